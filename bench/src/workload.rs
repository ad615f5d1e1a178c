//! The work of one sample, the pipes that both monitors serve alike, and the stopwatch.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use cinderbox_sandbox::{Result, printable};
use rustix::time::{ClockId, clock_gettime};

use crate::results::Profile;
use crate::{Context, failure};

/// The machine of every row that names no other, which has one vCPU.
pub const MEMORY_MIB: u64 = 256;
/// Every sample outside the user's store has it, for `--secret`.
pub const SECRET_VARIABLE: &str = "CINDERBOX_BENCH_SECRET";
pub const PYTHON: [&str; 3] = ["python3", "-c", "print(1)"];
const MIB: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Workload {
    pub argv: Vec<OsString>,
    pub start: Start,
    pub input: Option<Input>,
    /// How many bytes it must print, where that is known.
    pub output: Option<usize>,
    /// Whether [`Finished::output`] is to have all that it prints.
    pub keeps_output: bool,
}

/// A block of bytes, so many times.
#[derive(Clone)]
pub struct Input {
    block: Arc<[u8]>,
    count: usize,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub cpus: u8,
    pub memory_mib: u64,
}

#[derive(Clone, Default)]
pub enum Start {
    #[default]
    Restored,
    Cold,
    /// From the template of the [large](Size::LARGE) machine.
    Large,
    /// From the snapshot that each side has saved under this name.
    Saved(&'static str),
    /// With these options of `run`, which Firecracker cannot follow.
    With(Vec<OsString>),
    /// The same in the user's store, which has their images and snapshots.
    Own(Vec<OsString>),
}

impl Workload {
    pub fn new(argv: &[&str], output: usize) -> Self {
        Self { argv: words(argv), output: Some(output), ..Self::default() }
    }

    pub fn nothing() -> Self {
        Self::new(&["true"], 0)
    }

    pub fn python() -> Self {
        Self::new(&PYTHON, 2)
    }

    /// Only its exit status is checked.
    pub fn any_output(argv: &[&str]) -> Self {
        Self { argv: words(argv), ..Self::default() }
    }
}

impl Input {
    pub fn filler(mib: usize) -> Self {
        Self { block: vec![b'x'; MIB].into(), count: mib }
    }

    pub fn once(bytes: Vec<u8>) -> Self {
        Self { block: bytes.into(), count: 1 }
    }
}

impl Size {
    pub const STANDARD: Self = Self { cpus: 1, memory_mib: MEMORY_MIB };
    pub const LARGE: Self = Self { cpus: 2, memory_mib: 2048 };

    /// Those of `run`. One vCPU is its default.
    pub fn options(self) -> Vec<OsString> {
        let mut options = words(&["--memory", &format!("{}M", self.memory_mib)]);
        if self.cpus > 1 {
            options.extend(words(&["--cpus", &self.cpus.to_string()]));
        }
        options
    }
}

pub fn words(words: &[&str]) -> Vec<OsString> {
    words.iter().map(Into::into).collect()
}

/// A sample whose untimed preparation is done.
pub type Ready<'a> = Box<dyn FnOnce() -> Result<Finished<'a>> + Send + 'a>;

pub struct Finished<'a> {
    pub began: Duration,
    pub ended: Duration,
    /// What the benchmark itself used meanwhile. For Firecracker, it is the client.
    pub own_cpu: Duration,
    pub profile: Option<Profile>,
    /// Only the end, unless the workload keeps it.
    pub output: Vec<u8>,
    /// Dropped when no clock runs.
    pub remains: Option<crate::firecracker::Machine<'a>>,
}

/// The host's monotonic clock, which traces use too.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub fn own_cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The command's ends of its pipes. Both of its outputs share one.
pub struct Streams {
    pub input: Option<PipeReader>,
    pub output: PipeWriter,
}

/// The caller's ends, each served by a thread.
pub struct Caller {
    feeder: Option<JoinHandle<io::Result<()>>>,
    reader: JoinHandle<Output>,
    expected: Option<usize>,
}

pub struct Output {
    len: usize,
    /// All of it if the workload keeps it, and else the end of what was read last, where an error message would be.
    pub tail: Vec<u8>,
    pub ended: Duration,
}

impl Caller {
    pub fn new(workload: &Workload) -> Result<(Self, Streams)> {
        let (reader, output) = pipe()?;
        let (mut input, mut feeder) = (None, None);
        if let Some(Input { block, count }) = workload.input.clone() {
            let (from, mut to) = pipe()?;
            input = Some(from);
            feeder = Some(spawn(move || (0..count).try_for_each(|_| to.write_all(&block)))?);
        }
        let read = if workload.keeps_output { keep } else { drain };
        let caller = Self { feeder, reader: spawn(move || read(reader))?, expected: workload.output };
        // The threads settle before the clock starts.
        std::thread::sleep(Duration::from_millis(2));
        Ok((caller, Streams { input, output }))
    }

    /// Waits for the end of the output. A sample that did not do its work is an error.
    pub fn finish(self, what: &str, status: i32) -> Result<Output> {
        let Output { len, tail, ended } = self.reader.join().expect("a panic ends the process");
        let fed = self.feeder.is_none_or(|feeder| feeder.join().is_ok_and(|result| result.is_ok()));
        let problem = match self.expected {
            _ if status != 0 => format!("ended with status {status}"),
            _ if !fed => "did not read all its input".into(),
            Some(expected) if expected != len => format!("printed {len} bytes in place of {expected}"),
            _ => return Ok(Output { len, tail, ended }),
        };
        Err(failure(format!("a sample failed: {what} {problem}\n{}", printable(&tail).trim_end()), ""))
    }
}

/// As large as a user may make it, so that neither side gains by enlarging it.
fn pipe() -> Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe().to("create a pipe")?;
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, MIB);
    Ok((reader, writer))
}

fn drain(mut pipe: PipeReader) -> Output {
    let (mut buffer, mut len, mut last) = (vec![0; MIB], 0, 0);
    while let Ok(count @ 1..) = pipe.read(&mut buffer) {
        (len, last) = (len + count, count);
    }
    Output { ended: now(), len, tail: buffer[last.saturating_sub(2000)..last].into() }
}

fn keep(mut pipe: PipeReader) -> Output {
    let mut all = Vec::new();
    let _ = pipe.read_to_end(&mut all);
    Output { ended: now(), len: all.len(), tail: all }
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    std::thread::Builder::new().spawn(work).to("start a thread")
}
