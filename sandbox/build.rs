//! Builds the static programs that the library embeds: the monitor, the relay, and the guest's agent in its initramfs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["guest/src", "guest/protocol/src", "vmm/src", "relay/src", "snapshot/src", "Cargo.toml"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let [monitor, relay] = build(&out, ["cinderbox-vmm", "cinderbox-relay"], "pie");
    embed(&out, "monitor", &monitor);
    embed(&out, "relay", &relay);

    let mut initramfs = Vec::new();
    add_entry(&mut initramfs, "dev", 0o040_755, (0, 0), &[]);
    add_entry(&mut initramfs, "dev/console", 0o020_600, (5, 1), &[]);
    // Relocations would only dirty pages at boot.
    let [agent] = build(&out, ["cinderbox-guest"], "static");
    add_entry(&mut initramfs, "init", 0o100_755, (0, 0), &agent);
    println!("cargo::rustc-env=CINDERBOX_AGENT_START={}", initramfs.len() - agent.len().next_multiple_of(4));
    println!("cargo::rustc-env=CINDERBOX_AGENT_LEN={}", agent.len());
    add_entry(&mut initramfs, "TRAILER!!!", 0, (0, 0), &[]);
    embed(&out, "initramfs", &initramfs);
}

fn build<const N: usize>(out: &Path, packages: [&str; N], relocation_model: &str) -> [Vec<u8>; N] {
    // Beside the profiles' folders, so that they share one build. The outer cargo holds the lock on theirs.
    let builds = out.ancestors().find(|folder| folder.ends_with("build"));
    let target_dir = builds.and_then(|builds| builds.ancestors().nth(2)).unwrap_or(out).join("embedded");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--locked", "--profile", "embedded", "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .args(packages.map(|package| format!("--package={package}")))
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("-Ctarget-feature=+crt-static\x1f-Crelocation-model={relocation_model}"),
        )
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo starts");
    assert!(
        status.success(),
        "cannot build {packages:?}, which need the static C library: on Fedora or RHEL, glibc-static"
    );
    packages.map(|package| fs::read(target_dir.join(TARGET).join("embedded").join(package)).expect("cargo built it"))
}

fn embed(out: &Path, name: &str, bytes: &[u8]) {
    fs::write(out.join(name), bytes).expect("OUT_DIR is writable");
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    println!("cargo::rustc-env=CINDERBOX_{}_HASH={:016x}", name.to_uppercase(), hasher.finish());
}

/// Appends one file in cpio's "newc" format.
fn add_entry(archive: &mut Vec<u8>, name: &str, mode: usize, (major, minor): (usize, usize), data: &[u8]) {
    let inode = archive.len() + 1;
    let fields = [inode, mode, 0, 0, 1, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0];
    let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [header.as_bytes(), data] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
