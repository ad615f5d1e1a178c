//! The options that shape the machine.

use std::fs;

use crate::harness::{DEADLINE, Home, Scratch, python, run, sh};

/// Moves to each vCPU in turn, and prints where it finds itself.
const VISIT_CPUS: &str = r#"
import ctypes, os
for cpu in sorted(os.sched_getaffinity(0)):
    os.sched_setaffinity(0, {cpu})
    print(ctypes.CDLL(None).sched_getcpu())
"#;

#[test]
fn a_guest_is_restored_unless_it_is_asked_to_boot() {
    assert_eq!(run(&[], &["true"]).reported().finish().exited(0).report["start"], "restored");
    let home = Home::without_templates();
    let before = home.listing();
    assert_eq!(home.run(&["--cold"], &["true"]).reported().finish().exited(0).report["start"], "booted");
    assert_eq!(home.listing(), before);
}

#[test]
fn every_vcpu_runs_programs() {
    for (options, count) in [(&[][..], 1), (&["--cpus", "2"], 2), (&["--cold", "--cpus", "3"], 3)] {
        let expected: String = (0..count).map(|cpu| format!("{cpu}\n")).collect();
        assert_eq!(python(options, VISIT_CPUS).ok(), expected);
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_guest_can_have_32_vcpus() {
    let expected: String = (0..32).map(|cpu| format!("{cpu}\n")).collect();
    // They may all share one emulated CPU.
    let call = python(&["--cold", "--cpus", "32"], VISIT_CPUS).env("CINDERBOX_START_TIMEOUT", "5m");
    assert_eq!(call.deadline(2 * DEADLINE).ok(), expected);
}

#[test]
fn the_guest_has_512_mib_unless_another_size_is_asked_for() {
    for (options, mib) in [(&[][..], 512), (&["--cold", "--memory", "0.25GiB"], 256)] {
        let line = sh(options, "grep MemTotal /proc/meminfo").ok();
        let total = line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10;
        assert!((mib - 32..=mib).contains(&total), "{line}");
    }
}

#[test]
fn memory_above_the_4_gib_hole_holds_data_and_takes_disk_reads() {
    let program = r#"
import mmap, os, ctypes, struct
SIZE = 8 << 20
written, read = mmap.mmap(-1, SIZE), mmap.mmap(-1, SIZE)
written[:] = data = os.urandom(SIZE)
file = os.open("/file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
os.pwritev(file, [written], 0)
os.preadv(file, [read], 0)
print("intact", read[:] == data)
pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
for buffer in written, read:
    first = ctypes.addressof(ctypes.c_char.from_buffer(buffer)) // 4096
    entries = struct.iter_unpack("Q", os.pread(pagemap, SIZE // 4096 * 8, first * 8))
    print("above", any(entry % (1 << 55) * 4096 >= 4 << 30 for entry, in entries))
print("GiB", round(os.sysconf("SC_PHYS_PAGES") * 4096 / (1 << 30)))
"#;
    // Building the template covers the boot.
    let output = Home::without_templates().run(&["--memory", "4G"], &["python3", "-c", program]).ok();
    assert_eq!(output, "intact True\nabove True\nabove True\nGiB 4\n");
}

#[test]
fn a_kernel_of_ones_own_is_booted() {
    let (mut kernel, scratch) = (fs::read(Home::shared().kernel()).unwrap(), Scratch::new());
    let (old, new) = (b"%s version %s", b"%s variant %s");
    let at = kernel.windows(old.len()).position(|window| window == old).expect("the format of /proc/version");
    kernel[at..at + new.len()].copy_from_slice(new);
    let output = run(&["--cold", "--kernel", &scratch.file("vmlinux", kernel)], &["cat", "/proc/version"]).ok();
    assert!(output.starts_with("Linux variant 6.12"), "{output}");
}

#[test]
fn the_console_is_silent_unless_it_is_asked_for() {
    // The guest waits, because the console and the command's end travel apart.
    let script = "echo '<0>for the console' > /dev/kmsg; sleep 0.5; echo hi";
    assert_eq!(sh(&[], script).ok(), "hi\n");
    assert_eq!(sh(&["--console"], script).finish().exited(0).said("for the console").text(), "hi\n");
}

#[test]
fn the_console_of_a_cold_start_shows_the_boot() {
    assert_eq!(run(&["--cold", "--console"], &["true"]).finish().exited(0).said("Linux version 6.12").text(), "");
}
