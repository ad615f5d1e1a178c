//! Standard input, output and error.

use std::fs::File;
use std::io::{self, Read, Write};

use crate::harness::{assert_same_bytes, noise, python, run, sh, wait_until};

/// On both sides of each length at which a packet needs one more descriptor, or a write one more packet.
const SIZES: [usize; 9] = [32_767, 32_768, 32_769, 65_535, 65_536, 65_537, 98_303, 98_304, 98_305];

#[test]
fn output_and_errors_stay_apart_and_exact() {
    let outcome = sh(&[], r"printf 'out\0\377\r\n'; printf 'err\0\376' >&2; printf end").finish();
    outcome.exited(0);
    assert_eq!(outcome.stdout, b"out\0\xff\r\nend");
    assert_eq!(outcome.stderr_bytes, b"err\0\xfe");
}

#[test]
fn both_outputs_carry_megabytes_at_once() {
    let data = noise(4 << 20);
    let outcome = run(&["-i"], &["tee", "/dev/stderr"]).input(&*data).finish();
    assert_same_bytes(&outcome.exited(0).stdout, &data);
    assert_same_bytes(&outcome.stderr_bytes, &data);
}

#[test]
fn single_writes_of_32_767_to_98_305_bytes_arrive_whole() {
    for size in SIZES {
        let (data, block) = (noise(size), format!("bs={size}"));
        let outcome = run(&["-i"], &["dd", &block, "iflag=fullblock", "status=none"]).input(&*data).finish();
        assert_same_bytes(&outcome.exited(0).stdout, &data);
    }
}

#[test]
fn a_reader_that_stalls_loses_nothing() {
    let data = noise(16 << 20);
    let mut job = run(&["-i"], &["cat"]).input(&*data).spawn();
    job.wait_until_stalled();
    assert_same_bytes(&job.finish().exited(0).stdout, &data);
}

#[test]
fn megabytes_in_100_byte_writes_reach_a_slow_reader() {
    let mut job = python(&[], "import os\nfor n in range(40_000): os.write(1, b'%099d\\n' % n)").spawn();
    job.wait_until_stalled();
    let expected: String = (0..40_000).map(|n| format!("{n:099}\n")).collect();
    assert_same_bytes(&job.finish().exited(0).stdout, expected.as_bytes());
}

#[test]
fn megabytes_in_100_byte_writes_reach_a_slow_guest() {
    let (data, (stdin, mut feed)) = (noise(3_000_000), io::pipe().unwrap());
    let mut job = sh(&["-i"], "echo ready; sleep 2; cat").stdin(stdin).spawn();
    job.expect_line("ready");
    let sent = data.clone();
    std::thread::spawn(move || sent.chunks(100).try_for_each(|chunk| feed.write_all(chunk)));
    assert_same_bytes(&job.finish().exited(0).stdout, &data);
}

#[test]
fn a_non_blocking_output_loses_nothing() {
    let (data, (mut reader, stdout)) = (noise(2 << 20), io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&stdout, true).unwrap();
    let mut job = run(&["-i"], &["cat"]).input(&*data).stdout(stdout).spawn();
    // So that the pipe has been full before anything is read.
    wait_until("there is output", || rustix::io::ioctl_fionread(&reader).unwrap() > 0);
    std::thread::sleep(std::time::Duration::from_millis(500));
    let reading = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes)
    });
    job.finish().ok();
    assert_same_bytes(&reading.join().unwrap().unwrap(), &data);
}

#[test]
fn each_line_is_answered_before_the_next_is_sent() {
    let (stdin, mut feed) = io::pipe().unwrap();
    let mut job = run(&["-i"], &["cat"]).stdin(stdin).spawn();
    for line in ["one", "two", "three"] {
        writeln!(feed, "{line}").unwrap();
        job.expect_line(line);
    }
    drop(feed);
    assert_eq!(job.finish().ok(), "");
}

#[test]
fn the_reply_arrives_after_input_has_ended() {
    assert_eq!(sh(&["-i"], "count=$(wc -c); sleep 0.2; echo $count").input(noise(300_000)).ok(), "300000\n");
}

#[test]
fn input_arrives_after_output_has_ended() {
    let (stdin, mut feed) = io::pipe().unwrap();
    let mut job = sh(&["-i"], "echo closing; exec >&- 2>&-; read code; exit $code").stdin(stdin).spawn();
    job.expect_line("closing");
    writeln!(feed, "9").unwrap();
    job.finish().exited(9);
}

#[test]
fn input_is_left_unread_without_the_option() {
    let (mut stdin, mut feed) = io::pipe().unwrap();
    write!(feed, "for the next command").unwrap();
    drop(feed);
    assert_eq!(run(&[], &["cat"]).stdin(stdin.try_clone().unwrap()).ok(), "");
    assert_eq!(io::read_to_string(&mut stdin).unwrap(), "for the next command");
}

#[test]
fn a_run_ends_while_its_input_stays_open() {
    for options in [&[][..], &["-i"]] {
        let (stdin, _feed) = io::pipe().unwrap();
        assert_eq!(run(options, &["echo", "hi"]).stdin(stdin).ok(), "hi\n");
    }
}

#[test]
fn a_run_ends_while_its_input_goes_on() {
    let outcome = run(&["-i"], &["head", "-c", "3"]).stdin(File::open("/dev/zero").unwrap());
    assert_eq!(outcome.ok(), "\0\0\0");
}

#[test]
fn a_background_child_neither_delays_the_end_nor_cuts_the_output() {
    let expected: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert_same_bytes(sh(&[], "sleep 3000 & seq 100000").ok().as_bytes(), expected.as_bytes());
}

#[test]
fn a_background_child_that_writes_for_ever_does_not_delay_the_end() {
    let outcome = sh(&[], "yes >&2 & sleep 0.2; echo hi").finish();
    assert_eq!(outcome.exited(0).text(), "hi\n");
}

#[test]
fn endless_output_waits_for_its_reader() {
    let job = run(&[], &["yes"]).spawn();
    job.wait_until_stalled();
    let resident: u64 = job.processes().iter().map(|process| process.resident_bytes).sum();
    assert!((1..128 << 20).contains(&resident), "{resident} bytes are resident");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let mut job = run(&[], &["yes"]).spawn();
    job.expect_line("y");
    job.close_stdout();
    assert_eq!(job.finish().exited(128 + libc::SIGPIPE).stderr, "");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(&[], &["echo", "hi"]).stdout(full).finish().failed("no space left", "send it somewhere else");
}

#[test]
fn a_caller_may_have_closed_its_streams() {
    sh(&["-i"], "cat; echo lost; echo lost >&2; exit 3").after("exec <&- >&- 2>&-").finish().exited(3);
}
