//! One JSON object a line, on standard error. No caller passes a key, a token, a query or a body.
//!
//! A thread writes them, so that a stream that nobody reads stops only that thread. What does not fit is counted.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, Once, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat};
use cinderbox_sandbox::printable_json;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use serde_json::{Value, json};

use crate::lock;

/// How many bytes may wait for the reader.
const MAX_WAITING: usize = 1 << 20;

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0, reported: 0 });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: VecDeque<String>,
    /// Of those lines, and of the one that is being written.
    bytes: usize,
    dropped: u64,
    /// How many of them the log itself has told of.
    reported: u64,
}

pub fn info(event: &'static str, fields: Value) {
    enqueue(line("info", event, &fields));
}

pub fn warning(event: &'static str, fields: Value) {
    enqueue(line("warning", event, &fields));
}

/// How many lines were lost because the reader was too slow.
pub fn dropped() -> u64 {
    lock(&QUEUE).dropped
}

/// Waits until all lines are written, or for `timeout`.
pub fn flush(timeout: Duration) {
    drop(CHANGED.wait_timeout_while(lock(&QUEUE), timeout, |queue| queue.bytes > 0));
}

fn line(level: &str, event: &str, fields: &Value) -> String {
    let mut line = format!(r#"{{"time":"{}","level":"{level}","event":"{event}""#, timestamp(now()));
    for (name, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        line += &format!(r#","{name}":{value}"#);
    }
    printable_json(&line) + "}\n"
}

fn enqueue(line: String) {
    static WRITER: Once = Once::new();
    WRITER.call_once(|| drop(std::thread::Builder::new().name("log".into()).spawn(write_lines)));
    let mut queue = lock(&QUEUE);
    if queue.bytes + line.len() > MAX_WAITING {
        queue.dropped += 1;
        return;
    }
    queue.push(line);
    CHANGED.notify_all();
}

impl Queue {
    fn push(&mut self, line: String) {
        self.bytes += line.len();
        self.lines.push_back(line);
    }
}

fn write_lines() {
    let mut queue = lock(&QUEUE);
    loop {
        let Some(next) = queue.lines.pop_front() else {
            queue = CHANGED.wait(queue).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        drop(queue);
        write(next.as_bytes());
        queue = lock(&QUEUE);
        queue.bytes -= next.len();
        if queue.dropped > queue.reported && queue.bytes < MAX_WAITING / 2 {
            let count = queue.dropped - queue.reported;
            queue.reported = queue.dropped;
            queue.push(line("warning", "log_lines_dropped", &json!({ "count": count })));
        }
        CHANGED.notify_all();
    }
}

/// It takes no lock of the standard library's, which others would wait for.
fn write(mut bytes: &[u8]) {
    let stream = rustix::stdio::stderr();
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Ok(len @ 1..) => bytes = &bytes[len..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(rustix::event::poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None)),
            // A full disk or a closed pipe must not stop the server.
            _ => return,
        }
    }
}

/// Milliseconds since 1970.
pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

/// A time from [`now`], as RFC 3339 writes it.
pub fn timestamp(time: i64) -> String {
    DateTime::from_timestamp_millis(time).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Millis, true)
}
