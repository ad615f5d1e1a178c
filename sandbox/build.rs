//! Builds the guest's agent as a static binary and packs it into the initramfs that the library carries.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["../guest", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Beside the profiles' folders, so that they share one build. The outer cargo holds the lock on theirs.
    let target_dir = out.ancestors().nth(4).expect("OUT_DIR is PROFILE/build/PACKAGE/out").join("agent-build");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package", "cinderbox-guest", "--profile", "agent", "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        // The guest has no loader, and relocations would only dirty pages at boot.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo starts");
    assert!(status.success(), "the agent does not build");
    let agent = fs::read(target_dir.join(TARGET).join("agent/cinderbox-guest")).expect("cargo built the agent");

    let mut initramfs = Vec::new();
    add_entry(&mut initramfs, "dev", 0o040_755, (0, 0), &[]);
    add_entry(&mut initramfs, "dev/console", 0o020_600, (5, 1), &[]);
    add_entry(&mut initramfs, "init", 0o100_755, (0, 0), &agent);
    add_entry(&mut initramfs, "TRAILER!!!", 0, (0, 0), &[]);
    fs::write(out.join("initramfs"), &initramfs).expect("OUT_DIR is writable");

    let mut hasher = DefaultHasher::new();
    initramfs.hash(&mut hasher);
    println!("cargo::rustc-env=CINDERBOX_AGENT_HASH={:016x}", hasher.finish());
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
