//! The monitor's jail.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cinderbox_vmm::jail;
use cinderbox_vmm::seccomp::{self, Stage};
use rustix::process::{Pid, Signal, WaitOptions};
use serde_json::json;

use crate::harness::{Call, Guest, Home, Scratch, wait_until};

#[derive(Debug, PartialEq)]
enum Verdict {
    Succeeded,
    Refused,
    KilledBySeccomp,
}

/// Linux has it from 5.13.
fn has_landlock() -> bool {
    const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the call only returns a number.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, LANDLOCK_CREATE_RULESET_VERSION) > 0 }
}

/// The value of `--jail` that this host can meet.
fn strictest() -> &'static str {
    if has_landlock() { "strict" } else { "auto" }
}

/// Makes `attempt` in a child process, after `confine`.
fn judge(confine: &dyn Fn(), attempt: &dyn Fn() -> bool) -> Verdict {
    // SAFETY: the child uses only the allocator, which glibc keeps usable across a fork, and system calls.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        confine();
        let status = if attempt() { 0 } else { 1 };
        // SAFETY: the child must not return into the test harness.
        unsafe { libc::_exit(status) }
    };
    let (_, status) = rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    match (status.exit_status(), status.terminating_signal()) {
        (Some(0), _) => Verdict::Succeeded,
        (Some(1), _) => Verdict::Refused,
        (_, Some(libc::SIGSYS)) => Verdict::KilledBySeccomp,
        _ => panic!("the child ended with {status:?}"),
    }
}

#[test]
fn a_jailed_process_cannot_read_connect_start_or_signal() {
    let scratch = Scratch::new();
    let (file, listener) = (scratch.file("private", "text"), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, parent) = (listener.local_addr().unwrap(), rustix::process::getpid());
    let attempts: [(&str, &dyn Fn() -> bool); 4] = [
        ("read", &|| fs::read(&file).is_ok()),
        ("connect", &|| TcpStream::connect(address).is_ok()),
        ("start", &|| Command::new("/bin/true").exec().raw_os_error().is_none()),
        ("signal", &|| rustix::process::kill_process(parent, Signal::URG).is_ok()),
    ];
    let enter = || assert!(jail::enter(jail::Terms::default(), u64::MAX, 0).unwrap().namespaces);
    for (name, attempt) in attempts {
        assert_eq!(judge(&|| {}, attempt), Verdict::Succeeded, "{name} with no jail");
        for stage in [Stage::Setup, Stage::Main, Stage::Vcpu, Stage::CoreScheduling] {
            let whole_jail = || {
                enter();
                seccomp::confine(stage).unwrap();
            };
            assert_eq!(judge(&whole_jail, attempt), Verdict::KilledBySeccomp, "{name} in {stage:?}");
        }
    }
    // Landlock covers sockets and signals only on recent kernels, but paths on all.
    for (name, attempt) in [attempts[0], attempts[2]] {
        assert_eq!(judge(&enter, attempt), Verdict::Refused, "{name} without seccomp");
    }
}

#[test]
fn a_running_thread_has_at_most_24_calls_and_only_its_own_ioctls_and_signals() {
    let parent = std::process::id();
    // SAFETY: neither call has a pointer among its arguments.
    let other_ioctl = || unsafe { libc::ioctl(2, libc::FIOCLEX) == 0 };
    // SAFETY: as above.
    let other_process = || unsafe { libc::syscall(libc::SYS_tgkill, parent, parent, 0) == 0 };
    for stage in [Stage::Main, Stage::Vcpu, Stage::CoreScheduling] {
        assert!(seccomp::allowed(stage).len() <= 24, "{stage:?}");
        let confine = || seccomp::confine(stage).unwrap();
        assert_eq!(judge(&confine, &|| true), Verdict::Succeeded);
        assert_eq!(judge(&confine, &other_ioctl), Verdict::KilledBySeccomp);
        assert_eq!(judge(&confine, &other_process), Verdict::KilledBySeccomp);
    }
}

/// The files behind the monitor's descriptors and mappings, and whether it can write to each.
fn files_of(guest: &Guest<'_>) -> Vec<(u64, bool)> {
    let monitor = guest.pid("monitor");
    let entries = fs::read_dir(format!("/proc/{monitor}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let in_store = entries.filter(|path| fs::read_link(path).is_ok_and(|target| target.starts_with(guest.home.root())));
    let maps = fs::read_to_string(format!("/proc/{monitor}/maps")).unwrap();
    assert!(!maps.lines().any(|line| line.contains("/layer-") && line.contains("s ")), "a layer is mapped shared");
    // The mode of such a link is the descriptor's.
    in_store
        .map(|path| (path.metadata().unwrap().ino(), path.symlink_metadata().unwrap().mode() & 0o200 != 0))
        .collect()
}

#[test]
fn a_monitor_has_no_privilege_no_root_folder_and_nothing_writable_that_others_use() {
    let home = Home::with_template();
    let parent = home.create(&["--jail", strictest()]);
    assert_eq!(
        parent.inspect()["jail"],
        json!({"seccomp": true, "not_root": true, "namespaces": true, "landlock": has_landlock()})
    );
    let process = format!("/proc/{}", parent.pid("monitor"));
    let threads: Vec<_> = fs::read_dir(format!("{process}/task")).unwrap().map(|entry| entry.unwrap().path()).collect();
    for status in threads.iter().map(|thread| fs::read_to_string(thread.join("status")).unwrap()) {
        for line in ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert!(status.contains(line) && !status.contains("Uid:\t0\t"), "{line}: {status}");
        }
    }
    let limits = fs::read_to_string(format!("{process}/limits")).unwrap();
    assert!(limits.lines().any(|line| line.contains("address space") && line.contains(&(2560u64 << 20).to_string())));
    assert_eq!(fs::read(format!("{process}/environ")).unwrap(), b"");
    assert_eq!(fs::read_dir(format!("{process}/root")).unwrap().count(), 0);
    for namespace in ["ns/user", "ns/mnt"] {
        assert_ne!(
            fs::read_link(format!("{process}/{namespace}")).unwrap(),
            fs::read_link(format!("/proc/self/{namespace}")).unwrap()
        );
    }
    assert_eq!(fs::read(format!("{process}/cgroup")).unwrap(), fs::read("/proc/self/cgroup").unwrap());

    parent.sh("echo changed > /file; sync");
    parent.save("s");
    let fork = parent.fork(1).remove(0);
    let mut shared: Vec<u64> = files_of(&fork).iter().map(|(inode, _)| *inode).collect();
    shared.extend(
        fs::read_dir(home.root().join("snapshots/s")).unwrap().map(|file| file.unwrap().metadata().unwrap().ino()),
    );
    let (writable, read_only): (Vec<_>, Vec<_>) = files_of(&parent).into_iter().partition(|(_, writable)| *writable);
    assert!(writable.len() == 1 && !shared.contains(&writable[0].0), "{writable:?}");
    assert!(read_only.iter().all(|(inode, _)| shared.contains(inode)) && read_only.len() >= 3);
}

/// Runs `call` under a seccomp filter that fails `call_number`, as a container's profile or an old kernel does.
fn without(call_number: libc::c_long, call: Call) -> Call {
    answering(call_number, &[], libc::ENOSYS, call)
}

/// Runs `call` under a filter that answers `call_number` with `errno`, if its first arguments are `arguments`.
fn answering(call_number: libc::c_long, arguments: &[libc::c_int], errno: libc::c_int, call: Call) -> Call {
    let statement = |code: u16, jt: u8, jf: u8, k: u32| libc::sock_filter { code, jt, jf, k };
    let allow = statement(0x06, 0, 0, libc::SECCOMP_RET_ALLOW);
    let arguments = (16..).step_by(8).zip(arguments.iter().map(|argument| argument.unsigned_abs()));
    let mut filter: Vec<_> = std::iter::once((0, call_number.try_into().unwrap()))
        .chain(arguments)
        .flat_map(|(offset, value)| [statement(0x20, 0, 0, offset), statement(0x15, 1, 0, value), allow])
        .collect();
    filter.push(statement(0x06, 0, 0, libc::SECCOMP_RET_ERRNO | errno.unsigned_abs()));
    call.before_exec(move || {
        let program = libc::sock_fprog { len: filter.len().try_into().unwrap(), filter: filter.as_ptr().cast_mut() };
        rustix::thread::set_no_new_privs(true).unwrap();
        // SAFETY: the kernel copies the program, which outlives the call.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
    })
}

#[test]
fn a_layer_that_the_host_denies_is_named_and_the_others_hold() {
    let home = Home::shared();
    let layers =
        [(libc::SYS_unshare, "namespaces", "namespaces"), (libc::SYS_landlock_create_ruleset, "landlock", "Landlock")];
    for (call_number, field, name) in layers {
        let guest = home.guest(without(call_number, home.cinderbox(&["create"])).ok().trim());
        let mut expected = json!({"seccomp": true, "not_root": true, "namespaces": true, "landlock": has_landlock()});
        expected[field] = false.into();
        assert_eq!((guest.inspect()["jail"].take(), guest.sh("echo hi")), (expected, "hi\n".into()));
        assert!(without(call_number, home.cinderbox(&["doctor"])).ok().contains(&format!("missing: {name}")));
        let strict = without(call_number, home.run(&["--jail", "strict"], &["true"]));
        strict.finish().failed(&format!("this host denies: {name}"), "doctor");
    }
    without(libc::SYS_seccomp, home.run(&[], &["true"])).finish().failed("seccomp", "");
    let doctor = without(libc::SYS_seccomp, home.cinderbox(&["doctor"])).finish();
    assert!(doctor.exited(125).text().contains("FAIL jail            no monitor can start"), "{doctor:?}");
}

#[test]
fn a_host_that_forbids_programs_in_memory_passes_the_check_and_runs_guests() {
    let home = Home::shared();
    assert!(without(libc::SYS_memfd_create, home.cinderbox(&["doctor"])).ok().contains("in force: seccomp"));
    assert_eq!(without(libc::SYS_memfd_create, home.run(&[], &["echo", "hi"])).ok(), "hi\n");
}

/// Few kernels have it, so a filter answers in the kernel's place. The monitor's own filters still judge each call.
#[test]
fn core_scheduling_is_asked_for_where_it_exists() {
    let host = |errno, call| {
        let offered = answering(libc::SYS_prctl, &[libc::PR_SCHED_CORE, libc::PR_SCHED_CORE_GET], 0, call);
        answering(libc::SYS_prctl, &[libc::PR_SCHED_CORE, libc::PR_SCHED_CORE_CREATE], errno, offered)
    };
    let home = Home::shared();
    let guest = home.guest(host(libc::ENOMEM, home.cinderbox(&["create"])).ok().trim());
    assert_eq!(guest.sh("echo hi"), "hi\n");
    let logs = || home.cinderbox(&["logs", &guest.name]).ok();
    wait_until("the monitor has asked", || logs().contains("ask for core scheduling"));
    if has_landlock() {
        let strict = || home.run(&["--jail", "strict"], &["echo", "hi"]);
        assert_eq!(host(0, strict()).ok(), "hi\n");
        host(libc::ENOMEM, strict()).finish().failed("ask for core scheduling", "");
    }
}

#[test]
fn the_core_works_for_a_user_who_is_not_root() {
    let (home, own) = (Home::without_templates(), Scratch::new());
    let script = r#"
        [ "$(id -u)" != 0 ]; cd "$CINDERBOX_HOME"; echo sent > file
        cinderbox run --jail "$JAIL" python3 -c 'print(6 * 7)'
        cinderbox create --name a --jail "$JAIL" --ttl 10m; cinderbox cp ./file a:/file; cinderbox snapshot save a s
        fork=$(cinderbox fork a); cinderbox cp "$fork:/file" ./back; cat back; cinderbox rm a "$fork""#;
    let call =
        home.run(&["--from", "s"], &["cat", "/file"]).env("SOURCE", home.root()).env("CINDERBOX_HOME", own.root());
    let mut call = call.env("JAIL", strictest()).after(r#"cp -R "$SOURCE"/* "$CINDERBOX_HOME""#);
    if rustix::process::geteuid().is_root() {
        let groups = format!("--groups={}", fs::metadata("/dev/kvm").unwrap().gid());
        call = call.after(r#"chown -R 4242:4242 "$CINDERBOX_HOME""#).under(&[
            "setpriv",
            "--reuid=4242",
            "--regid=4242",
            &groups,
        ]);
    }
    assert_eq!(call.after(script).ok(), "42\na\nsent\nsent\n");
}
