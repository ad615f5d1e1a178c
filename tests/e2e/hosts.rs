//! Hosts that cannot run a guest, made up with mounts that only the one command sees.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use crate::harness::{Call, Home, Scratch};

fn without_kvm(call: Call) -> Call {
    call.after_mounting("mount -t tmpfs none /dev")
}

fn with_forbidden_kvm(call: Call) -> Call {
    // In a further user namespace, with no user mapped, the command has no privilege left to override the mode.
    call.after_mounting("mount -t tmpfs none /dev; : > /dev/kvm; chmod 0 /dev/kvm").under(&["unshare", "--user"])
}

/// Its `/dev/kvm` is a plain file, so an attempt to start a guest would fail with another message.
fn with_pvm(call: Call) -> Call {
    call.after_mounting(
        "mount -t tmpfs none /dev; : > /dev/kvm
        mount -t tmpfs none /sys/module; mkdir /sys/module/kvm_pvm; echo live > /sys/module/kvm_pvm/initstate",
    )
}

/// Asserts that both `run` and `doctor` name the cause and the remedy, and that nothing was stored.
#[track_caller]
fn assert_explained(host: fn(Call) -> Call, check: &str, cause: &str, remedy: &str) {
    let home = Home::without_templates();
    let before = home.listing();
    for options in [&[][..], &["--cold"]] {
        host(home.run(options, &["true"])).finish().failed(cause, remedy);
    }
    assert_eq!(home.listing(), before);

    let outcome = host(home.cinderbox(&["doctor", "--json"])).finish();
    let checks: Vec<Value> = serde_json::from_slice(&outcome.exited(125).stdout).unwrap();
    let failures: Vec<_> = checks.iter().filter(|check| check["verdict"] == "failure").collect();
    let detail = failures[0]["detail"].as_str().unwrap();
    assert!(failures.len() == 1 && failures[0]["name"] == check, "{outcome:?}");
    assert!(detail.contains(cause) && detail.contains(remedy) && detail.contains("--emulate"), "{detail}");
}

#[test]
fn a_host_without_kvm_is_explained() {
    assert_explained(without_kvm, "kvm", "/dev/kvm: no such file", "modprobe");
}

#[test]
fn a_user_who_may_not_open_kvm_is_told_how_to_get_access() {
    assert_explained(with_forbidden_kvm, "kvm", "/dev/kvm: permission denied", "usermod -aG kvm");
}

#[test]
fn a_pvm_host_is_refused_before_any_guest_starts() {
    assert_explained(with_pvm, "backend", "PVM", "--kernel");
}

#[test]
fn a_host_disk_that_the_guest_fills_is_explained() {
    let (home, small) = (Home::with_template(), Scratch::new());
    // The scratch disk lies in the store's top folder. The rest stays where it is.
    let mounts = r#"mount -t tmpfs -o size=4m none "$CINDERBOX_HOME"; ln -s "$SOURCE"/* "$CINDERBOX_HOME""#;
    let call = home.sh(&[], "head -c 16M /dev/zero > /file; sync; sleep 3000");
    let call = call.env("SOURCE", home.root()).env("CINDERBOX_HOME", small.root()).after_mounting(mounts);
    call.finish().failed("no space left", "free some space");
}

#[test]
fn a_host_disk_with_no_room_for_the_template_is_explained() {
    let (home, small) = (Home::without_templates(), Scratch::new());
    let size: u64 = [home.image(), home.kernel()].map(|path| fs::metadata(path).unwrap().len()).iter().sum();
    let mounts = format!(
        r#"mount -t tmpfs -o size={} none "$CINDERBOX_HOME"; cp -R --sparse=never "$SOURCE"/* "$CINDERBOX_HOME""#,
        size + (8 << 20)
    );
    let call = home.run(&[], &["true"]).env("SOURCE", home.root()).env("CINDERBOX_HOME", small.root());
    call.after_mounting(&mounts).finish().failed("no space left", "free some space");
}

#[test]
fn a_limit_on_file_size_is_explained() {
    let home = Home::with_template();
    let call = home.sh(&[], "head -c 16M /dev/zero > /file; sync; sleep 3000");
    call.after("ulimit -f 2048").finish().failed("file too large", "ulimit -f");
}

#[test]
fn a_store_that_forbids_programs_runs_guests() {
    let mounts = r#"mount --bind "$CINDERBOX_HOME" "$CINDERBOX_HOME"; mount -o remount,bind,noexec "$CINDERBOX_HOME""#;
    assert_eq!(Home::shared().run(&[], &["echo", "hi"]).after_mounting(mounts).ok(), "hi\n");
}

#[test]
fn a_stored_monitor_that_was_cut_short_is_replaced() {
    let home = Home::with_template();
    let programs = fs::read_dir(home.root().join("programs")).unwrap().map(|entry| entry.unwrap().path());
    let monitors: Vec<_> = programs.filter(|path| path.to_str().unwrap().contains("monitor-")).collect();
    monitors.iter().for_each(|monitor| home.detach(monitor).set_len(8192).unwrap());
    assert_eq!(home.run(&[], &["echo", "hi"]).ok(), "hi\n");
    assert!(monitors.iter().any(|monitor| monitor.metadata().unwrap().len() > 8192));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn too_few_descriptors_are_named_wherever_they_run_out() {
    let home = Home::shared();
    home.run(&[], &["true"]).ok();
    for limit in 5.. {
        let outcome = home.run(&[], &["true"]).after(&format!("ulimit -n {limit}")).finish();
        if outcome.status.success() {
            break;
        }
        outcome.failed("", "ulimit -n");
    }
}

#[test]
fn too_many_descriptors_in_flight_are_named() {
    let (sender, _receiver) = UnixStream::pair().unwrap();
    let file = fs::File::open("/dev/null").unwrap();
    for _ in 0..30 {
        cinderbox_vmm::control::send(&sender, &0_u8, &[file.as_fd(); 10]).unwrap();
    }
    // In a user namespace even root is held to the limit.
    let call = Home::shared().run(&[], &["true"]).after_mounting("ulimit -n 200");
    call.finish().failed("too many references", "ulimit -n");
}
