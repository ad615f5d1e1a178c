//! The file: one JSON object to a line and to a write, and a bounded amount for each sandbox.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;

use super::event::{Budget, Event, Reason, Text};
use crate::base::{Context, Error, Result, lock, now, printable_json, random_name};

/// Bytes for each [`Budget`]. They leave room below 32 MiB for the lines that are always written.
const BUDGETS: [usize; 5] = [7 << 20, 8 << 20, 960 << 10, 12 << 20, 4 << 20];

pub struct Log {
    file: File,
    path: PathBuf,
    id: String,
    name: Option<Text>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What is left of each budget, until a line does not fit.
    room: [Option<usize>; BUDGETS.len()],
    dropped: u64,
    dropped_in_guest: u64,
    /// The last write stopped in the middle of its line.
    is_torn: bool,
    has_ended: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    sandbox: &'a str,
    name: &'a Option<Text>,
    source: &'static str,
    #[serde(flatten)]
    event: &'a Event,
}

impl Log {
    /// Opens `path` for the sandbox with this `id`, or for a new one.
    pub fn open(path: &Path, id: Option<String>, name: Option<&str>) -> Result<Self> {
        if path == Path::new("-") {
            return Err(Error::invalid(
                "the audit log cannot go to standard output",
                "give --audit a file; write one of that name as ./-",
            ));
        }
        // A pipe could stall the supervisor, and would mix the long lines of several sandboxes.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            let message = format!("the audit log {} is not a regular file", path.display());
            return Err(Error::invalid(message, "give --audit the path of a file, which need not exist"));
        }
        let opened = File::options().append(true).create(true).mode(0o600).open(path);
        let (file, path) = opened.and_then(|file| Ok((file, path.canonicalize()?))).on("open the audit log", path)?;
        let state = Mutex::new(State { room: BUDGETS.map(Some), ..State::default() });
        Ok(Self { file, path, id: id.unwrap_or_else(random_name), name: name.map(Text::new), state })
    }

    /// Absolute, so that it means the same to a supervisor.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Appends `event`, or counts it as dropped. That is an error only if the file refused it.
    pub fn write(&self, event: &Event) -> Result<()> {
        let (mut state, budget) = (lock(&self.state), event.budget());
        if state.has_ended {
            return Ok(());
        }
        let Some(room) = state.room[budget as usize] else {
            state.dropped += 1;
            return Ok(());
        };
        let mut line = self.line(event);
        // One byte more, for the line feed after a torn line.
        state.room[budget as usize] = room.checked_sub(line.len() + 1);
        if state.room[budget as usize].is_none() {
            state.dropped += 1;
            line = self.line(&Event::LogFull { budget });
        }
        let written = self.append(&mut state, line).on("write the audit log", &self.path);
        written.map_err(|error| error.with_remedy("make room for it, or give --audit a file somewhere else"))
    }

    /// For an event that happens whether or not it can be logged.
    pub fn note(&self, event: &Event) {
        let _ = self.write(event);
    }

    pub fn count_dropped_in_guest(&self, count: u64) {
        let mut state = lock(&self.state);
        state.dropped_in_guest = state.dropped_in_guest.saturating_add(count);
    }

    /// Writes the last lines, whatever is left of the budgets. Nothing follows them.
    pub fn end(&self, cause: Option<Event>, reason: Reason, caught_up: bool) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.has_ended, true) {
            return;
        }
        if let Some(cause) = cause {
            let _ = self.append(&mut state, self.line(&cause));
        }
        let State { dropped, dropped_in_guest, .. } = *state;
        let dropped = dropped.saturating_add(dropped_in_guest);
        let end = match reason {
            Reason::Stopped => Event::Stop { caught_up, dropped, dropped_in_guest },
            _ => Event::End { reason, caught_up, dropped, dropped_in_guest },
        };
        let _ = self.append(&mut state, self.line(&end));
    }

    fn line(&self, event: &Event) -> String {
        let source = if matches!(event.budget(), Budget::Processes | Budget::GuestLimits) { "guest" } else { "host" };
        let line = Line { time: timestamp(now()), sandbox: &self.id, name: &self.name, source, event };
        printable_json(&serde_json::to_string(&line).expect("events are plain data")) + "\n"
    }

    /// The rest of a short write is not sent after it: another sandbox's line may have come between.
    fn append(&self, state: &mut State, mut line: String) -> io::Result<()> {
        if state.is_torn {
            line.insert(0, '\n');
        }
        let written = (&self.file).write(line.as_bytes()).and_then(|len| {
            state.is_torn = len < line.len();
            if state.is_torn { Err(io::Error::other("there is room for only part of a line")) } else { Ok(()) }
        });
        written.inspect_err(|_| state.dropped += 1)
    }
}

/// RFC 3339, in UTC, for a `time` since 1970.
fn timestamp(time: Duration) -> String {
    let is_leap = |year: u64| year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
    let (mut days, seconds) = (time.as_secs() / 86_400, time.as_secs() % 86_400);
    let (mut year, mut month) = (1970, 0);
    while let Some(rest) = days.checked_sub(365 + u64::from(is_leap(year))) {
        (days, year) = (rest, year + 1);
    }
    let months = [31, 28 + u64::from(is_leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    while let Some(rest) = days.checked_sub(months[month]) {
        (days, month) = (rest, month + 1);
    }
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{year}-{:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{:06}Z", month + 1, days + 1, time.subsec_micros())
}

#[cfg(test)]
pub mod tests {
    use std::sync::Arc;

    use cinderbox_protocol::{Spawned, Start};
    use serde_json::{Value, json};

    use super::*;
    use crate::audit::Invocation;
    use crate::audit::event::Limit;

    pub struct Fixture {
        pub log: Arc<Log>,
        _folder: tempfile::TempDir,
    }

    impl Fixture {
        pub fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            Self { log: Arc::new(Log::open(&folder.path().join("log"), None, None).unwrap()), _folder: folder }
        }

        fn text(&self) -> String {
            std::fs::read_to_string(self.log.path()).unwrap()
        }

        pub fn lines(&self) -> Vec<Value> {
            self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
        }
    }

    fn process(command_line: impl Into<Vec<u8>>) -> Event {
        Spawned { command_line: Some(command_line.into().into()), ..Spawned::default() }.into()
    }

    #[test]
    fn a_guests_bytes_become_one_line_of_inert_json() {
        let (fixture, hostile) = (Fixture::new(), "\"}\n{\\\x1b[2J\x7f\u{9b}\u{202e}\u{2028}\u{e0041}");
        fixture.log.note(&process([hostile.as_bytes(), b"\0\0a\xff\0"].concat()));
        assert!(fixture.text().trim_end().bytes().all(|byte| byte.is_ascii_graphic()), "{:?}", fixture.text());
        assert_eq!(fixture.lines()[0]["argv"], json!([hostile, "", "a\\xff"]));
    }

    #[test]
    fn no_line_is_longer_than_80_kib() {
        let (fixture, long) = (Fixture::new(), vec![1; 1 << 20]);
        let (user, workdir) = (String::from_utf8(long.clone()).ok(), Some(long.clone().into()));
        let words = vec![long.clone().into(); 2];
        let start = Start { argv: words.clone(), env: words, user, workdir, ..Start::default() };
        let command = Event::Command { command: 1, invocation: Invocation::new(&start, None) };
        [command, process(long), process(vec![0; 1 << 20])].iter().for_each(|event| fixture.log.note(event));
        assert_eq!(fixture.text().lines().filter(|line| line.len() <= 80 << 10 && line.contains("[cut]")).count(), 3);
    }

    #[test]
    fn a_flood_of_processes_crowds_out_nothing_else() {
        let fixture = Fixture::new();
        (0..2000).for_each(|_| fixture.log.note(&process([b'x'; 8000])));
        fixture.log.note(&Event::Limit { limit: Limit::Memory, count: 1 });
        fixture.log.note(&Event::Save { snapshot: Text::new("later") });
        let events: Vec<_> = fixture.lines().iter().map(|line| line["event"].clone()).collect();
        assert_eq!(events[events.len() - 4..], ["process", "log_full", "limit", "save"]);
    }

    #[test]
    fn a_full_log_stays_within_32_mib_and_ends_with_the_count_of_what_it_lacks() {
        const ROUNDS: usize = 12_000;
        let fixture = Fixture::new();
        let failure = || Event::Failure { message: Text::new([b'x'; 1000]) };
        let long = || Text::new([b'x'; 1000]);
        let events = [
            process([b'x'; 1000]),
            Event::Limit { limit: Limit::Pids, count: 1 },
            failure(),
            Event::ConnectionEnd {
                connection: u64::MAX,
                host: long(),
                port: 1,
                sent_bytes: u64::MAX,
                received_bytes: u64::MAX,
            },
            Event::Denial { host: long(), port: None, reason: long(), allow: None },
        ];
        (0..ROUNDS).flat_map(|_| &events).for_each(|event| fixture.log.note(event));
        fixture.log.count_dropped_in_guest(5);
        fixture.log.end(Some(failure()), Reason::Failure, false);
        fixture.log.note(&failure());

        let lines = fixture.lines();
        let (notices, last_lines) = (BUDGETS.len(), 2);
        assert!(fixture.text().len() <= 32 << 20);
        assert_eq!(lines.last().unwrap()["dropped"], events.len() * ROUNDS - (lines.len() - notices - last_lines) + 5);
    }

    #[test]
    fn times_follow_the_calendar() {
        let times = [0, 951_868_799, 4_107_542_400].map(|seconds| timestamp(Duration::new(seconds, 1000)));
        assert_eq!(
            times,
            ["1970-01-01T00:00:00.000001Z", "2000-02-29T23:59:59.000001Z", "2100-03-01T00:00:00.000001Z"]
        );
    }
}
