//! The streams between real pipes and sockets. Events are made up, which is safe: a spurious one is harmless.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use cinderbox_protocol::frame::{self, Kind, MAX_PAYLOAD};
use rustix::event::epoll::EventFlags;
use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;

use super::{Input, Output, Outputs};
use crate::connection::Connection;
use crate::connection::tests::{pair, raw_frame};

const BULK_SIZE: usize = 256 << 10;

fn non_blocking(fd: OwnedFd) -> OwnedFd {
    rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK).unwrap();
    fd
}

fn stdout_pipe() -> (Outputs, File) {
    let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).unwrap();
    (Outputs::new(Output::pipe(non_blocking(ours), Kind::Stdout, BULK_SIZE), None), theirs.into())
}

fn stdin_pipe() -> (Input, File) {
    let (theirs, ours) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).unwrap();
    (Input::pipe(non_blocking(ours), BULK_SIZE), theirs.into())
}

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

fn read_stdout(mut host: UnixStream) -> Vec<u8> {
    let (mut all, mut payload) = (Vec::new(), Vec::new());
    while let Ok(kind) = frame::read(&mut host, MAX_PAYLOAD, &mut payload) {
        assert_eq!(kind, Kind::Stdout);
        all.extend_from_slice(&payload);
    }
    all
}

fn send_the_rest(outputs: &mut Outputs, mut connection: Connection) {
    while !(connection.flush() && outputs.is_complete()) {
        outputs.send(&mut connection);
    }
}

#[test]
fn output_arrives_whole_in_writes_of_any_size() {
    for write_len in [100, 16_385, 98_305, 3 << 20] {
        let (mut connection, host) = pair();
        let (mut outputs, mut process) = stdout_pipe();
        let writer = thread::spawn(move || pattern(3 << 20).chunks(write_len).try_for_each(|it| process.write_all(it)));
        let reader = thread::spawn(|| read_stdout(host));
        while !writer.is_finished() {
            outputs.notice(Kind::Stdout, EventFlags::IN);
            outputs.send(&mut connection);
            thread::yield_now();
        }
        outputs.mark_end();
        send_the_rest(&mut outputs, connection);
        assert!(reader.join().unwrap() == pattern(3 << 20), "writes of {write_len} bytes");
    }
}

#[test]
fn output_after_the_exit_is_read_but_not_sent() {
    let (connection, host) = pair();
    let (mut outputs, mut process) = stdout_pipe();
    process.write_all(b"before").unwrap();
    outputs.mark_end();
    process.write_all(b"after").unwrap();
    send_the_rest(&mut outputs, connection);
    assert_eq!(read_stdout(host), b"before");

    outputs.absorb(false);
    assert_eq!(rustix::io::ioctl_fionread(&process), Ok(0));
    assert_eq!(outputs.backlog.len(), 0);
}

#[test]
fn input_arrives_whole_in_frames_of_any_size_and_then_ends() {
    for frame_len in [100, 16_385, 98_305, MAX_PAYLOAD] {
        let (mut connection, mut host) = pair();
        let (mut input, mut process) = stdin_pipe();
        thread::spawn(move || {
            let data = pattern(3 << 20);
            data.chunks(frame_len).chain([&[][..]]).try_for_each(|it| host.write_all(&raw_frame(Kind::Stdin, it)))
        });
        let reader = thread::spawn(move || {
            let mut all = Vec::new();
            process.read_to_end(&mut all).map(|_| all)
        });
        while !reader.is_finished() {
            connection.notice(EventFlags::IN);
            input.receive(&mut connection);
            thread::yield_now();
        }
        assert!(reader.join().unwrap().unwrap() == pattern(3 << 20), "frames of {frame_len} bytes");
    }
}

#[test]
fn input_for_a_process_that_closed_its_end_is_discarded() {
    let (mut connection, mut host) = pair();
    let (mut input, process) = stdin_pipe();
    drop(process);
    let writer = thread::spawn(move || host.write_all(&raw_frame(Kind::Stdin, &pattern(MAX_PAYLOAD))));
    while !writer.is_finished() {
        connection.notice(EventFlags::IN);
        input.receive(&mut connection);
    }
    writer.join().unwrap().unwrap();
    assert!(matches!(input, Input::Closed));
}
