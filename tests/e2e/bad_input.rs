//! Bad input gets status 125, its cause and its remedy.

use std::fs::{self, File};
use std::io::Read;

use rustix::fs::{CWD, Mode};

use crate::harness::{Home, Scratch, run, sh};

/// An x86-64 ELF file whose one segment is `code`, at 16 MiB.
fn kernel_of(code: &[u8]) -> Vec<u8> {
    const ADDRESS: u64 = 16 << 20;
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let (executable, x86_64, load, read_execute, len) = (2, 62, 1, 5, code.len() as u64);
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend([executable, x86_64, 1, 0].map(u16::to_le_bytes).concat());
    file.extend([ADDRESS, HEADER.into(), 0].map(u64::to_le_bytes).concat());
    file.extend([0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    file.extend([load, read_execute].map(u32::to_le_bytes).concat());
    file.extend([(HEADER + SEGMENT).into(), ADDRESS, ADDRESS, len, len, 1].map(u64::to_le_bytes).concat());
    file.extend(code);
    file
}

/// Machine code that writes `text` to the serial port.
fn print(text: &str) -> Vec<u8> {
    const MOV_DX_PORT: [u8; 4] = [0x66, 0xba, 0xf8, 0x03];
    const MOV_AL: u8 = 0xb0;
    const OUT_DX_AL: u8 = 0xee;
    MOV_DX_PORT.into_iter().chain(text.bytes().flat_map(|byte| [MOV_AL, byte, OUT_DX_AL])).collect()
}

#[test]
fn a_guest_that_never_answers_is_ended_with_its_console_shown() {
    const JUMP_TO_ITSELF: &[u8] = &[0xeb, 0xfe];
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let kernel = scratch.file("kernel", kernel_of(&[&print("last \x1b[31mwords\n"), JUMP_TO_ITSELF].concat()));
    for options in [&["--kernel", &kernel][..], &["--kernel", &kernel, "--cold"]] {
        let outcome = home.run(options, &["true"]).env("CINDERBOX_START_TIMEOUT", "2").reported().finish();
        outcome.failed("did not answer within 2s", "the default kernel").said("| last ").said("words");
        assert!(!outcome.stderr.contains('\x1b'), "{outcome:?}");
        assert_eq!(outcome.report["ending"], "guest_crash");
    }
    home.wait_until_no_process_remains();
    assert_eq!(home.templates().len(), 0);
}

#[test]
fn a_kernel_that_faults_at_once_is_a_crash() {
    const UNDEFINED_INSTRUCTION: &[u8] = &[0x0f, 0x0b];
    let scratch = Scratch::new();
    let kernel = scratch.file("kernel", kernel_of(UNDEFINED_INSTRUCTION));
    run(&["--cold", "--kernel", &kernel], &["true"]).finish().failed("the guest crashed", "the default kernel");
}

#[test]
fn a_file_that_is_no_kernel_is_refused() {
    let (home, scratch, mut start) = (Home::without_templates(), Scratch::new(), Vec::new());
    File::open(home.kernel()).unwrap().take(3 << 20).read_to_end(&mut start).unwrap();
    rustix::fs::mkfifoat(CWD, scratch.path("fifo"), Mode::RWXU).unwrap();
    for (kernel, cause, remedy) in [
        (scratch.file("text", "not a kernel\n".repeat(100)), "not an uncompressed x86-64 Linux kernel", "vmlinux"),
        (scratch.file("empty", ""), "not an uncompressed x86-64 Linux kernel", "vmlinux"),
        (scratch.file("short", start), "cut short", "vmlinux"),
        (scratch.path("fifo"), "is not a file", "vmlinux"),
        (scratch.path("."), "is not a file", "vmlinux"),
        (scratch.path("missing"), "missing: no such file", "check the path"),
    ] {
        home.run(&["--kernel", &kernel], &["true"]).finish().failed(cause, remedy);
    }
}

#[test]
fn a_size_out_of_range_is_refused() {
    for (option, value, cause) in [
        ("--memory", "16M", "too little memory"),
        ("--memory", "512", "too little memory"),
        ("--memory", "100T", "too much memory"),
        ("--disk", "1M", "too little disk"),
        ("--disk", "100T", "too much disk"),
    ] {
        run(&[option, value], &["true"]).finish().failed(cause, &format!("give {option} from"));
    }
}

#[test]
fn bad_usage_is_refused() {
    for (options, cause) in [
        (&["--cpus", "0"][..], "1..=32"),
        (&["--cpus", "33"], "1..=32"),
        (&["--memory", "lots"], "such as 512M"),
        (&["--timeout", "0"], "above zero"),
        (&["--no-such-option"], "--no-such-option"),
    ] {
        run(options, &["true"]).finish().failed(cause, "--help");
    }
    Home::shared().cinderbox(&["no-such-command"]).finish().failed("no-such-command", "--help");
    Home::shared().cinderbox(&[]).finish().exited(125).said("Usage:");
}

#[test]
fn a_bad_start_timeout_is_refused() {
    run(&[], &["true"]).env("CINDERBOX_START_TIMEOUT", "soon").finish().failed("CINDERBOX_START_TIMEOUT", "such as");
}

#[test]
fn bad_variables_are_refused() {
    let scratch = Scratch::new();
    run(&["-e", "=value"], &["true"]).finish().failed("cannot name a variable", "NAME=value");
    run(&["--env-file", &scratch.path("missing")], &["true"]).finish().failed("missing", "check the path");
    run(&["--env-file", &scratch.file("env", "A=1\nno name\n")], &["true"]).finish().failed("line 2", "NAME=value");
}

#[test]
fn an_unknown_user_or_group_is_refused() {
    run(&["-u", "stranger"], &["true"]).finish().failed("no user \"stranger\"", "-u");
    run(&["-u", "user:strangers"], &["true"]).finish().failed("no group \"strangers\"", "-u");
}

#[test]
fn a_working_folder_that_is_a_file_is_refused() {
    run(&["-w", "/etc/passwd"], &["true"]).finish().failed("/etc/passwd", "-w");
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_command_runs() {
    let scratch = Scratch::new();
    sh(&["--report", &scratch.path("missing/report")], "echo ran").finish().failed("the report", "check the path");
}

#[test]
fn an_unknown_image_is_refused() {
    // A name that a registry could have would be looked for on Docker Hub.
    run(&["--image", "../kernel"], &["true"]).finish().failed("no image ../kernel", "--image");
}

#[test]
fn a_store_that_lacks_a_part_asks_for_setup() {
    Home::empty().run(&[], &["true"]).finish().failed("no image default", "cinderbox setup");
    let home = Home::without_templates();
    fs::remove_file(home.kernel()).unwrap();
    home.run(&[], &["true"]).finish().failed("the guest kernel", "cinderbox setup");
}

#[test]
fn an_image_of_the_wrong_length_asks_for_setup() {
    let home = Home::without_templates();
    fs::remove_file(home.image()).unwrap();
    fs::write(home.image(), "short").unwrap();
    home.run(&[], &["true"]).finish().failed("damaged", "cinderbox setup");
}
