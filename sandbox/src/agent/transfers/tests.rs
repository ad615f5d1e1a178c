//! Outputs, from an agent that sends the files of a folder or breaks the rules.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use cinderbox_protocol::tree::{self, Entry, Item, Source, Time};
use cinderbox_protocol::{Failure, Reply, Request, frame};
use tempfile::TempDir;

use super::Outputs;
use crate::agent::Transport;
use crate::base::{Result, path_from_bytes};
use crate::types::OutputOutcome::{Copied, Failed, Missing};
use crate::types::{Ending, OutputOutcome, Report, Transfer};

/// It answers each request for a path on a thread.
struct Agent {
    answer: fn(&Path, &mut UnixStream),
    timeout: Duration,
}

const HONEST: Agent = Agent { answer: send_real_files, timeout: Duration::from_secs(60) };

fn send_real_files(path: &Path, host: &mut UnixStream) {
    match Source::open(path) {
        Ok(source) => drop(frame::write_message(host, &Reply::Done).map(|()| source.send(host))),
        Err(error) => {
            let is_missing = matches!(&error, tree::Error::File { cause, .. } if cause.raw_os_error() == Some(2));
            let kind = if is_missing { Failure::NotFound } else { Failure::Other };
            frame::write_message(host, &Reply::Failed { kind, message: error.to_string() }).unwrap();
        }
    }
}

/// Begins a folder, and never ends it.
fn send_for_ever(host: &mut UnixStream, pause: Duration) {
    let time = Time { seconds: 0, nanoseconds: 0 };
    let folder = Item::Folder(Entry { name: Vec::new().into(), mode: 0o755, accessed: time, modified: time });
    let mut bytes = Vec::new();
    frame::encode(&Reply::Done, &mut bytes);
    frame::encode(&folder, &mut bytes);
    while host.write_all(&std::mem::take(&mut bytes)).is_ok() {
        frame::encode(&Item::Skipped(b"pipe".to_vec().into()), &mut bytes);
        thread::sleep(pause);
    }
}

impl Transport for Agent {
    fn open_socket(&self) -> Result<UnixStream> {
        let ((ours, mut theirs), answer) = (UnixStream::pair().unwrap(), self.answer);
        thread::spawn(move || {
            let mut payload = Vec::new();
            frame::read(&mut theirs, frame::MAX_REQUEST, &mut payload).unwrap();
            let Request::CopyOut { source } = frame::decode(&payload).unwrap() else { panic!("it is no copy") };
            answer(path_from_bytes(&source), &mut theirs);
        });
        Ok(ours)
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }
}

/// A folder with the folders `guest` and `host`.
struct Sides(TempDir);

impl Sides {
    fn new(script: &str) -> Self {
        let sides = Self(tempfile::tempdir().unwrap());
        sides.sh(&format!("mkdir guest host; {script}"));
        sides
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = std::process::Command::new("bash").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn files(&self) -> String {
        self.sh("find host ! -type d -printf '%P\\n' | LC_ALL=C sort | xargs")
    }

    fn prepare(&self, pairs: &[&str]) -> Result<Outputs> {
        // Files' times move in ticks, and no guest starts between two of these runs.
        self.sh("touch before after; until test after -nt before; do touch after; done");
        let transfer = |pair: &&str| {
            let (source, destination) = pair.split_once(':').unwrap();
            Transfer { source: source.into(), destination: self.0.path().join("host").join(destination) }
        };
        Outputs::prepare(&pairs.iter().map(transfer).collect::<Vec<_>>())
    }

    /// As after a command that succeeded, and for which `host/in` was copied in.
    fn fetch(&self, agent: Agent, pairs: &[&str]) -> Report {
        let (mut outputs, root) = (self.prepare(pairs).unwrap(), self.0.path().canonicalize().unwrap());
        outputs.expect(root.join("guest"), [root.join("host/in").as_path()].into_iter()).unwrap();
        let mut report = Report::killed_by(0);
        (report.status, report.ending) = (0, Ending::Exit);
        outputs.fetch(&(Arc::new(agent) as Arc<dyn Transport>), 1 << 20, &mut report);
        report
    }
}

fn outcomes(report: &Report) -> Vec<OutputOutcome> {
    report.outputs.iter().map(|output| output.outcome).collect()
}

#[test]
fn a_second_run_puts_everything_where_the_first_did() {
    for (pair, files) in [
        ("out:a/b", "a/b/f"),
        ("out:a/b/", "a/b/out/f"),
        ("out:a/.", "a/out/f"),
        ("out/:a", "a/f"),
        ("out/.:a/", "a/f"),
        ("out:there", "there/f"),
        ("out/f:a/b", "a/b"),
        ("out/f:a/b/", "a/b/f"),
        ("out/f:there", "there/f"),
        ("out/f:link/", "there/f"),
        ("to-folder:a/", "a/to-folder/f"),
        ("sub/to-file:a", "a"),
    ] {
        let sides = Sides::new(
            "mkdir guest/{out,sub} host/there; echo 1 >guest/out/f; ln -s there host/link
            ln -s out guest/to-folder; ln -s ../to-folder/f guest/sub/to-file",
        );
        for _ in 0..2 {
            let output = sides.fetch(HONEST, &[pair]).outputs.remove(0);
            assert_eq!((output.outcome, output.bytes, output.message), (Copied, 2, None), "{pair}");
            assert_eq!(sides.sh("find host -type f -printf %P"), files, "{pair}");
        }
    }
}

#[test]
fn an_older_file_is_removed_or_named_and_an_input_is_never_removed() {
    let sides = Sides::new("mkdir -p guest/out host/{tree,in}; touch guest/out/new host/{file,tree/old,in/own,in/old}");
    let report = sides.fetch(HONEST, &["gone:file", "out:tree", "own:in/own", "out/new/gone:in/old"]);
    assert_eq!((report.status, outcomes(&report)), (0, vec![Missing, Copied, Missing, Missing]));
    assert_eq!(sides.files(), "in/own tree/new tree/old\n");
    let older: Vec<_> = report.outputs.iter().map(|output| output.has_older_files).collect();
    assert_eq!(older, [false, true, true, false]);
    assert!(report.outputs[1].message.as_ref().unwrap().ends_with("host/tree/old"));
}

#[test]
fn a_destination_that_cannot_work_is_refused_and_left_alone() {
    let sides = Sides::new("cd host; touch file; mkfifo pipe; ln -s file link");
    for (pairs, cause) in [
        (&["a:file/b"][..], "not a directory"),
        (&["a:file/"], "not a directory"),
        (&["a/.:file"], "is not a folder"),
        (&["a:link"], "is a symlink"),
        (&["link:."], "is a symlink"),
        (&["a:pipe"], "a pipe"),
        (&["a:/proc/version"], "cannot write the output /proc/version"),
        (&[":a"], "two paths"),
        (&["a:file", "b:./file"], "two outputs"),
        (&["a/x:.", "b/x:."], "two outputs"),
    ] {
        let error = sides.prepare(pairs).err().unwrap().to_string();
        assert!(error.contains(cause), "{pairs:?}: {error}");
    }
    assert_eq!(sides.files(), "file link pipe\n");
}

#[test]
fn one_output_cannot_lead_another_out_of_its_destination() {
    let sides = Sides::new(
        "mkdir outside guest/{a,b}; touch guest/f; ln -s $PWD/outside guest/a/x; ln -s $PWD/outside guest/b/x",
    );
    let report = sides.fetch(HONEST, &["a:one", "f:one/x/f", "b:two", "f:two/x"]);
    assert_eq!(outcomes(&report), [Failed, Copied, Copied, Failed]);
    assert_eq!(fs::read_dir(sides.0.path().join("outside")).unwrap().count(), 0);
}

#[test]
fn an_output_that_fails_costs_the_status_but_not_the_others() {
    let sides = Sides::new(
        "cd guest; ln -s loop loop; ln -s gone dangling; mkfifo $'\\e'; head -c 2M </dev/zero >big; echo >f",
    );
    let report = sides.fetch(HONEST, &["loop:a", "dangling:b", "\x1b:c", "big:d", "f:e"]);
    assert_eq!(outcomes(&report), [Failed, Missing, Failed, Failed, Copied]);
    assert_eq!((report.status, report.ending, sides.files()), (125, Ending::Failure, "e\n".into()));
    assert!(!report.outputs[2].message.as_ref().unwrap().contains('\x1b'));
}

#[test]
fn a_stream_without_end_is_cut_whether_it_is_fast_or_slow() {
    let flood = Agent { answer: |_, host| send_for_ever(host, Duration::ZERO), ..HONEST };
    let message = Sides::new("").fetch(flood, &["a:b"]).outputs.remove(0).message.unwrap();
    assert!(message.contains("larger than 1M"), "{message}");

    // It would take 80 s to reach the limit on size. On a busy host it may also miss one frame's deadline.
    let (answer, timeout) = (|_: &Path, host: &mut UnixStream| send_for_ever(host, Duration::from_millis(20)), 100);
    let trickle = Agent { answer, timeout: Duration::from_millis(timeout) };
    let message = Sides::new("").fetch(trickle, &["a:b"]).outputs.remove(0).message.unwrap();
    assert!(message.contains("too slowly") || message.contains("did not answer"), "{message}");
}
