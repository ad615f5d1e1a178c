//! Named snapshots and forks.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use cinderbox_snapshot::machine::Machine;
use cinderbox_snapshot::{Manifest, STATE_FILE, Snapshot};

use crate::harness::{Guest, Home, Scratch};

/// Holds a counter, an open file and a loopback connection, and tells of them to whoever connects.
const SERVER: &str = r#"
import os, socket, time
server = socket.create_server(("127.0.0.1", 7000))
near = socket.create_connection(("127.0.0.1", 7000))
far, _ = server.accept()
file = open("/unlinked", "w+"); os.unlink("/unlinked")
count, before = 0, time.monotonic()
print("ready")
while True:
    client, _ = server.accept()
    count += 1
    near.send(b"x"); file.write(far.recv(1).decode()); file.seek(0)
    assert time.monotonic() >= before; before = time.monotonic()
    client.send(f"{count} {file.read()} {os.urandom(8).hex()} {time.time():.0f}".encode()); client.close()
"#;
const ASK: &str = "cat </dev/tcp/127.0.0.1/7000";

/// Asserts the server's count, and returns its random word.
#[track_caller]
fn assert_count(guest: &Guest<'_>, count: usize) -> String {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (earliest, answer, latest) = (now() - 1, guest.sh(ASK), now() + 2);
    let [counted, file, random, time] = answer.split(' ').collect::<Vec<_>>()[..] else { panic!("{answer:?}") };
    assert_eq!((counted, file), (&*count.to_string(), &*"x".repeat(count)));
    assert!((earliest..=latest).contains(&time.parse().unwrap()), "{time} is not the time");
    random.into()
}

fn folder(home: &Home, snapshot: &str) -> PathBuf {
    home.root().join("snapshots").join(snapshot)
}

#[test]
fn a_saved_process_counts_on_by_itself_in_each_copy() {
    let home = Home::with_template();
    let original = home.create(&[]);
    original.start_python(SERVER);
    assert_count(&original, 1);
    original.save("counting");
    let copies = [(); 3].map(|()| home.create(&["--from", "counting"]));
    for (steps, guest) in (1..).zip(copies.iter().chain([&original])) {
        (2..2 + steps).for_each(|count| drop(assert_count(guest, count)));
    }
    assert!(home.sh(&["--from", "counting"], ASK).ok().starts_with("2 xx "));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn twenty_forks_have_their_own_names_disks_and_randomness() {
    let home = Home::shared();
    let parent = home.create(&["-e", "INHERITED=yes"]);
    parent.start_python(SERVER);
    let forks = parent.fork(20);
    let random: BTreeSet<_> = forks.iter().chain([&parent]).map(|guest| assert_count(guest, 1)).collect();
    assert_eq!(random.len(), 21);
    forks[0].sh("echo first > /file; sync");
    parent.sh("test ! -e /file");
    drop(parent);
    assert_eq!(forks[1].sh("test ! -e /file; echo $INHERITED $(uname -n)"), format!("yes {}\n", forks[1].name));
}

#[test]
fn a_snapshot_stores_only_its_changes_and_outlives_all_that_it_came_from() {
    const HASHES: &str = "sync; echo 3 > /proc/sys/vm/drop_caches; cksum /disk* /dev/shm/*";
    let home = Home::with_template();
    let first = home.create(&[]);
    first.sh("head -c 8M /dev/urandom > /disk1; sync");
    first.save("first");
    drop(first);

    // These pages are written by the devices, and not by the vCPU.
    let second = home.create(&["--from", "first"]);
    second.exec(&["-i"], &["sh", "-c", "cat > /dev/shm/sent"]).input(crate::harness::noise(300_000)).ok();
    second.sh("dd if=/dev/vda of=/disk2 bs=64k count=4 iflag=direct oflag=direct status=none");
    second.save("second");
    let expected = second.sh(HASHES);
    drop(second);
    let [first, second] =
        ["first", "second"].map(|name| home.json(&["snapshot", "inspect", name])["added_bytes"].as_u64().unwrap());
    assert!(first > 16 << 20 && second < first / 2, "{first} and {second} bytes were added");

    home.cinderbox(&["snapshot", "rm", "first"]).ok();
    ["images", "tags", "kernel"].iter().for_each(|part| fs::remove_dir_all(home.root().join(part)).unwrap());
    home.cinderbox(&["gc"]).ok();
    assert_eq!(home.cinderbox(&["snapshot", "verify", "second"]).ok(), "second: ok\n");
    assert_eq!(home.sh(&["--from", "second"], HASHES).ok(), expected);
}

#[test]
fn many_saves_stay_within_the_caps_and_each_restores_its_own_moment() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    for step in 0..10 {
        guest.sh(&format!("echo {step} >> /dev/shm/steps; echo {step} >> /steps; sync"));
        guest.save(&format!("s{step}"));
    }
    assert!(home.json(&["snapshot", "inspect", "s9"])["layers"].as_u64().unwrap() <= 8);
    let script = "echo 3 > /proc/sys/vm/drop_caches; cat /steps /dev/shm/steps | tr -d '\n'";
    assert_eq!(home.sh(&["--from", "s3"], script).ok(), "01230123");
    assert_eq!(home.sh(&["--from", "s9"], script).ok(), "0123456789".repeat(2));
    assert_eq!(guest.sh(script), "0123456789".repeat(2));
}

#[test]
fn an_export_runs_in_an_empty_store_and_holds_nothing_that_was_overwritten() {
    // The marker is made in place, so that no other copy of it lies in the guest's memory.
    const WRITE: &str = r#"
import mmap, sys
with open("/secret", "r+b") as file, mmap.mmap(file.fileno(), 0) as page:
    for at in range(64): page[at] = (at * int(sys.argv[1]) + 11) % 251
    page.flush()"#;
    let marker = |factor: usize| (0..64).map(|at| u8::try_from((at * factor + 11) % 251).unwrap()).collect::<Vec<_>>();
    let (home, empty, scratch) = (Home::with_template(), Home::empty(), Scratch::new());
    let guest = home.create(&[]);
    guest.sh("head -c 4096 /dev/zero > /secret");
    for (factor, snapshot) in [("37", "old"), ("41", "new")] {
        guest.exec(&[], &["python3", "-c", WRITE, factor]).ok();
        guest.save(snapshot);
    }
    let holds = |home: &Home, snapshot: &str, factor: usize| {
        let (folder, marker) = (folder(home, snapshot), marker(factor));
        let layers = Snapshot::open(&folder).unwrap().manifest.layers;
        let read = |layer: &cinderbox_snapshot::Layer| fs::read(folder.join(layer.id.file_name())).unwrap();
        layers.iter().any(|layer| read(layer).chunks(4096).any(|page| page.starts_with(&marker)))
    };
    home.cinderbox(&["snapshot", "export", "new", &scratch.path("export")]).ok();
    empty.cinderbox(&["snapshot", "import", &scratch.path("export"), "moved"]).ok();
    assert!(holds(&home, "old", 37) && holds(&empty, "moved", 41) && !holds(&empty, "moved", 37));
    assert_eq!(empty.run(&["--from", "moved"], &["head", "-c64", "/secret"]).finish().stdout, marker(41));
}

#[test]
fn saving_and_forking_do_not_disturb_a_stream_and_every_copy_answers() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    let script = "i=0; until [ -e /stop ]; do seq $i $((i + 999)); i=$((i + 1000)); done";
    let mut stream = guest.exec(&[], &["sh", "-c", script]).spawn();
    stream.expect_line("0");
    let done = AtomicBool::new(false);
    let output = std::thread::scope(|scope| {
        let reader = scope.spawn(|| stream.finish().ok());
        // Connections open and close all the while.
        scope.spawn(|| (0..500).take_while(|_| !done.load(Ordering::Relaxed)).for_each(|_| drop(guest.sh(":"))));
        for round in 0..2 {
            guest.save(&format!("s{round}"));
            assert_eq!(home.run(&["--from", &format!("s{round}")], &["echo", "hi"]).ok(), "hi\n");
            // The copy of the streaming command has lost its connection, and does not hang on it.
            guest.fork(1)[0].sh("touch /stop; while pgrep -xf 'sh -c i=0.*' >/dev/null; do sleep 0.2; done");
        }
        done.store(true, Ordering::Relaxed);
        guest.sh("touch /stop");
        reader.join().unwrap()
    });
    assert!(output.lines().zip(1..).all(|(line, number)| line.parse() == Ok(number)), "a line is lost or repeated");
    assert_eq!(output.lines().count() % 1000, 999);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_fork_has_one_instant_of_a_guest_that_rewrites_much_memory_and_disk_meanwhile() {
    // Each round stamps 24 MiB of memory and 2 MiB of disk, where it expects the stamp of the round before.
    const STAMP: &str = r#"
import mmap, os
still, busy, block = os.urandom(1 << 20) * 24, mmap.mmap(-1, 24 << 20), mmap.mmap(-1, 64 << 10)
disk = os.open("/stamps", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
os.ftruncate(disk, 2 << 20)
print("ready")
stamp, is_last = 0, False
while not is_last:
    is_last, next = os.path.exists("/dev/shm/stop"), stamp % 255 + 1
    for at in range(0, len(busy), 4096):
        assert busy[at] == stamp, "memory"
        busy[at] = next
    for at in range(0, 2 << 20, len(block)):
        os.preadv(disk, [block], at)
        assert block[0] == block[-1] == stamp, "disk"
        block[0] = block[-1] = next
        os.pwritev(disk, [block], at)
    stamp = next
assert still == still[:1 << 20] * 24
open("/dev/shm/whole", "w")
"#;
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.start_python(STAMP);
    let forks = [guest.fork(1), guest.fork(1)];
    guest.save("after");
    home.cinderbox(&["snapshot", "verify", "after"]).ok();
    let finish = "touch /dev/shm/stop; while pgrep python3 >/dev/null; do sleep 0.2; done; test -e /dev/shm/whole";
    forks.iter().flatten().chain([&guest]).for_each(|guest| drop(guest.sh(finish)));
    home.sh(&["--from", "after"], finish).ok();
}

#[test]
fn vector_registers_and_timers_survive_a_restore_on_two_vcpus() {
    // Keeps a value in the upper half of ymm7 while it counts, and returns only if that changes.
    const SPIN: &str = r#"
import ctypes, mmap
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex("c5fe6f3f" "48ff4720" "c5c55707" "c4e27d17c0" "74f1" "c3"))
with open("/dev/shm/state", "w+b") as file:
    file.write(bytes(range(1, 33)) + bytes(8)); file.flush(); state = mmap.mmap(file.fileno(), 0)
address = lambda buffer: ctypes.addressof(ctypes.c_char.from_buffer(buffer))
print("ready")
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address(code))(address(state))"#;
    const STILL_COUNTS: &str = "for cpu in 0 1; do taskset -c $cpu sleep 0.1; done
        before=$(cksum </dev/shm/state)
        while [ \"$before\" = \"$(cksum </dev/shm/state)\" ]; do pgrep -x python3 >/dev/null; done
        sleep 0.3; pgrep -cx python3";
    let home = Home::shared();
    let guest = home.create(&["--cold", "--cpus", "2", "--memory", "128M"]);
    guest.start_python(SPIN);
    assert_eq!(guest.sh(STILL_COUNTS), "1\n");
    let fork = guest.fork(1).remove(0);
    drop(guest);
    assert_eq!(fork.sh(STILL_COUNTS), "1\n");
}

#[test]
fn a_snapshot_fixes_its_machine_and_its_name() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.save("s");
    let conflicts: [&[&str]; 6] = [
        &["--cpus", "2"],
        &["--memory", "1G"],
        &["--disk", "1G"],
        &["--kernel", "k"],
        &["--cold"],
        &["--image", "default"],
    ];
    for options in conflicts {
        home.run(&[&["--from", "s"], options].concat(), &["true"]).finish().failed("fixes its machine", options[0]);
    }
    home.run(&["--from", "s", "--cpus", "1", "--memory", "512M", "--disk", "4G"], &["true"]).ok();
    home.cinderbox(&["snapshot", "save", &guest.name, "s"]).finish().failed("already", "snapshot rm s");
    home.run(&["--from", "absent"], &["true"]).finish().failed("no snapshot absent", "snapshot ls");
}

#[test]
fn a_bad_snapshot_is_refused_by_name_of_the_cause() {
    let home = Home::with_template();
    home.create(&[]).save("s");
    let state = folder(&home, "s").join(STATE_FILE);
    let good = fs::read(&state).unwrap();
    let patched = |at: usize, byte: u8| [&good[..at], &[byte], &good[at + 1..]].concat();
    let forged = |change: fn(&mut Machine)| {
        let mut manifest = Manifest::from_bytes(&good).unwrap();
        let mut machine = Machine::from_bytes(&manifest.machine).unwrap();
        change(&mut machine);
        manifest.machine = machine.to_bytes();
        manifest.to_bytes()
    };
    fn leaf(machine: &mut Machine, function: u32) -> &mut [u32; 4] {
        &mut machine.cpu.cpuid.iter_mut().find(|leaf| leaf.function == function).unwrap().registers
    }
    let cases = [
        (good[..good.len() / 2].to_vec(), "truncated"),
        (patched(100, !good[100]), "altered"),
        (patched(8, 3), "too new"),
        (patched(0, b'X'), "not a cinderbox snapshot"),
        (forged(|machine| leaf(machine, 1)[2] |= 1 << 5), "this host's CPU lacks: bit 5 of CPUID leaf 0x1"),
        (forged(|machine| leaf(machine, 0)[1] = u32::from_le_bytes(*b"Else")), "this host's CPU lacks: a CPU by Else"),
        (forged(|machine| machine.vcpus[0].sregs = vec![0xff; 312].into()), "KVM refuses"),
        (forged(|machine| machine.transports[2].queues[0].size = 3), "restore a queue"),
        (forged(|machine| machine.transports.push(machine.transports[0].clone())), "more disks than mounts"),
    ];
    for (bytes, cause) in cases {
        home.detach(&state);
        fs::write(&state, bytes).unwrap();
        home.run(&["--from", "s"], &["true"]).finish().failed(cause, "").said("the snapshot s");
    }

    fs::write(&state, &good).unwrap();
    let newest = Manifest::from_bytes(&good).unwrap().layers.pop().unwrap().id.file_name();
    home.detach(&folder(&home, "s").join(&newest)).write_all_at(b"damage", 5000).unwrap();
    home.cinderbox(&["snapshot", "verify", "s"]).finish().failed(&format!("altered: its {newest}"), "");
    home.cinderbox(&["snapshot", "rm", "s"]).ok();
}
