//! The command line, and how it becomes the library's options.

use std::ffi::{OsStr, OsString};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_sandbox::{Command, CpuBaseline, Error, ErrorKind, Options, Result, units};
use clap::{Args, Parser, Subcommand};

use crate::habits::Lesson;
use crate::labels::Label;
use crate::{copy, env_file, images, policy, serve, snapshots, terminal};

/// Run untrusted code in a fresh microVM, in milliseconds
#[derive(Parser)]
#[command(name = "cinderbox", version, args_override_self = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run one command in a fresh sandbox
    Run(Box<Run>),
    /// Start a sandbox that lasts, and print its name
    Create(Box<Create>),
    /// Run a command in a sandbox
    Exec(Box<Exec>),
    /// Copy files into or out of a sandbox
    Cp(copy::Arguments),
    /// Print what a sandbox changed in its workspace, as a patch
    Diff(crate::workspace::Diff),
    /// Make those changes in the workspace's folder
    Apply(crate::workspace::Apply),
    /// Start copies of a running sandbox, and print their names
    Fork {
        name: String,
        /// How many
        #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
        count: usize,
    },
    /// List sandboxes
    #[command(alias = "ps", alias = "list")]
    Ls {
        #[command(flatten)]
        list: List,
        /// Changes nothing: all are listed
        #[arg(short, long)]
        all: bool,
        /// The same as --label
        #[arg(short, long, value_name = "label=KEY[=VALUE]", value_parser = label_filter)]
        filter: Vec<Label>,
    },
    /// Describe a sandbox, as JSON
    Inspect {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a sandbox's console and its monitor's log, or a job's output
    Logs(crate::jobs::LogsArguments),
    /// List a sandbox's background commands
    Jobs(crate::jobs::ListArguments),
    /// Wait for a job to end, and exit with its status
    Wait(crate::jobs::Target),
    /// Kill or signal a job and its descendants
    Kill(crate::jobs::KillArguments),
    /// Show what sandboxes use: CPU, memory, disk and traffic
    Stats(crate::stats::Arguments),
    /// Change a sandbox's allowed hosts, ports or time to live
    Update(crate::update::Arguments),
    /// Save sandboxes, and free their memory and processes
    Stop {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Resume stopped sandboxes
    Start {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// End sandboxes and remove them
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Ignore missing ones, and forget those of other hosts
        #[arg(short, long)]
        force: bool,
    },
    /// Remove dead sandboxes, outdated templates, the build cache, and what interrupted commands left
    Gc(Format),
    /// Save sandboxes, and manage what was saved
    #[command(subcommand)]
    Snapshot(snapshots::Action),
    /// Pull, import, list, inspect, verify and remove images
    #[command(subcommand)]
    Image(images::Action),
    /// The same as `image ls`
    Images(Format),
    /// The same as `image pull`
    Pull(images::Pull),
    /// The same as `image rm`
    Rmi(images::Remove),
    /// Build an image from a Dockerfile
    Build(Box<crate::build::Arguments>),
    /// Make an image of a sandbox's files, variables, user and folder
    Commit { name: String, image: String },
    /// Serve sandboxes over HTTP, to E2B's SDKs
    Serve(Box<serve::Arguments>),
    /// Give a model a sandbox, over MCP on standard input and output
    Mcp(Box<crate::mcp::Arguments>),
    /// Build the guest kernel and the default image
    Setup {
        /// Also fetch what `run --emulate` needs
        #[arg(long)]
        emulate: bool,
    },
    /// Check that this host can run sandboxes
    Doctor {
        /// Also try real guests, and print a report that is fit for a bug
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Measure what sandboxes cost, alone or against Firecracker
    Bench(Box<crate::bench::Bench>),
}

impl Action {
    /// Parses a valid `run` or `exec`. Describing every other command to clap would be a sixth of an `exec`'s time.
    pub fn parse_quickly() -> Option<Self> {
        let words: Vec<_> = std::env::args_os().skip(1).collect();
        match words.first()?.as_bytes() {
            b"run" => parse_alone(words).map(Self::Run),
            b"exec" => parse_alone(words).map(Self::Exec),
            _ => None,
        }
    }
}

/// Help and errors are left to the parser of all commands.
fn parse_alone<T: Args>(words: Vec<OsString>) -> Option<T> {
    // Freeing these would only take time.
    let mut parser = ManuallyDrop::new(T::augment_args(clap::Command::new("").args_override_self(true)));
    T::from_arg_matches_mut(&mut ManuallyDrop::new(parser.try_get_matches_from_mut(words).ok()?)).ok()
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct List {
    /// Print only their names
    #[arg(short, long, conflicts_with = "json")]
    pub quiet: bool,
    /// Only those with this label; with no value, any matches
    #[arg(long, value_name = "KEY[=VALUE]")]
    pub label: Vec<Label>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Create {
    /// Its name, which is also its host name [default: random]
    #[arg(long)]
    pub name: Option<String>,
    /// Remove it this long after it starts
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub ttl: Option<Duration>,
    /// Stop it when it has been idle this long, and start it again when it is needed
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub idle_stop: Option<Duration>,
    /// A note by which `ls` finds it
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    pub label: Vec<Label>,
    #[command(flatten)]
    pub start: Start,
    #[command(flatten)]
    pub environment: Environment,
}

#[derive(Args)]
pub struct Exec {
    pub name: String,
    /// Leave it running in the background, and print its job's id
    #[arg(short, long)]
    pub detach: bool,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, required = true, value_name = "CMD")]
    pub argv: Vec<OsString>,
    #[command(flatten)]
    pub process: Process,
}

#[derive(Args)]
pub struct Run {
    /// The program and its arguments [default: the image's command]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub argv: Vec<OsString>,
    /// If the command succeeds, make its changes in the workspace's folder
    #[arg(long)]
    pub apply: bool,
    /// Do without KVM, in QEMU's emulator: slow, and no security boundary
    #[arg(long)]
    pub emulate: bool,
    /// Neither learn which memory the command touches, nor use what earlier runs have taught
    #[arg(long)]
    pub no_learning: bool,
    /// Write where the time went, as a Chrome trace
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Pass the command to the image's entry point, as Docker does
    #[arg(long)]
    pub with_entrypoint: bool,
    /// Changes nothing: the sandbox is always removed
    #[arg(long)]
    rm: bool,
    #[command(flatten)]
    pub transfers: crate::transfers::TransferFlags,
    #[command(flatten)]
    pub start: Start,
    #[command(flatten)]
    pub process: Process,
}

#[derive(Args)]
#[command(next_help_heading = "Machine")]
pub struct Start {
    /// The image to start from; pulled if the store lacks it [default: default]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// The snapshot to start from
    #[arg(long, value_name = "SNAP")]
    from: Option<String>,
    /// Boot instead of restoring a template
    #[arg(long)]
    cold: bool,
    /// Boot this uncompressed Linux kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// vCPUs, from 1 to 32 [default: 1]
    #[arg(long, value_name = "N", value_parser = cpus)]
    cpus: Option<u8>,
    /// Hold the CPU to x86-64-v2 or x86-64-v3, so that snapshots move between unlike hosts of one vendor
    #[arg(long, value_name = "LEVEL")]
    cpu_baseline: Option<CpuBaseline>,
    /// Memory [default: 512M]
    #[arg(short, long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<u64>,
    /// Room for what the guest writes [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    disk: Option<u64>,
    /// The most processes and threads in the guest
    #[arg(long, alias = "pids-limit", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Option<u32>,
    /// End the sandbox after this much CPU time on the host, with status 124
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    cpu_time: Option<Duration>,
    /// With strict, refuse to start unless every layer of the jail is in force [default: auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "strict"])]
    jail: Option<String>,
    /// Append commands, guest processes, limits and failures to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Copy the guest's console to standard error
    #[arg(long)]
    console: bool,
    #[command(flatten)]
    mounts: crate::mounts::MountFlags,
    #[command(flatten)]
    policy: policy::Flags,
}

#[derive(Args)]
#[command(next_help_heading = "Process")]
pub struct Environment {
    /// Set a variable; with no value, pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Read variables from a file, one to a line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The working folder in the guest
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run as this user, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Process")]
pub struct Process {
    #[command(flatten)]
    environment: Environment,
    /// Forward standard input
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Kill the command after this long, with status 124
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Write how the command ended, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

/// Docker takes a decimal number, so `2.0` is two.
fn cpus(text: &str) -> std::result::Result<u8, Box<dyn std::error::Error + Send + Sync>> {
    const FRACTION: &str =
        "--cpus takes whole vCPUs: round up, as in --cpus 1, and cap their use with --cpu-time DURATION";
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    match whole.parse() {
        Ok(count @ 1..=32) if is_whole => Ok(count),
        _ if !is_whole && text.parse::<f64>().is_ok() => Err(Lesson(FRACTION).into()),
        _ => Err("write a number in 1..=32".into()),
    }
}

fn label_filter(text: &str) -> std::result::Result<Label, Lesson> {
    const OTHER: &str = "--filter takes only label=KEY[=VALUE]: for others, use --json and a tool such as jq";
    text.strip_prefix("label=").map(Label::from).ok_or(Lesson(OTHER))
}

impl Start {
    /// The options, and a policy file's time limit for a command.
    pub fn options(self) -> Result<(Options, Option<Duration>)> {
        let mut options = Options::default();
        (options.image, options.snapshot, options.cold, options.kernel) =
            (self.image, self.from, self.cold, self.kernel);
        (options.cpus, options.memory, options.disk, options.console) =
            (self.cpus, self.memory, self.disk, self.console);
        (options.pids, options.cpu_time, options.audit) = (self.pids, self.cpu_time, self.audit);
        options.cpu_baseline = self.cpu_baseline;
        options.strict_jail = self.jail.is_some_and(|mode| mode == "strict");
        options.start_timeout = start_timeout()?;
        self.mounts.apply_to(&mut options)?;
        let timeout = self.policy.apply_to(&mut options)?;
        Ok((options, timeout))
    }
}

pub fn start_timeout() -> Result<Option<Duration>> {
    const VARIABLE: &str = "CINDERBOX_START_TIMEOUT";
    let invalid = |remedy: String| Error::new(ErrorKind::Invalid, format!("{VARIABLE} is not valid"), remedy);
    std::env::var_os(VARIABLE).map(|text| units::duration(&text.to_string_lossy()).map_err(invalid)).transpose()
}

impl Environment {
    /// Files come first, so that `-e` wins.
    pub fn command(self, argv: Vec<OsString>) -> Result<Command> {
        let mut entries = Vec::new();
        for path in &self.env_file {
            entries.extend(env_file::read(path)?);
        }
        let mut command = Command::new(argv);
        for entry in entries.into_iter().chain(self.env) {
            let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default();
            if let Some(value) = parts.next().map(OsString::from).or_else(|| std::env::var_os(name)) {
                command.env.push((name.into(), value));
            }
        }
        (command.workdir, command.user) = (self.workdir, self.user);
        Ok(command)
    }
}

impl Process {
    pub fn command(self, argv: Vec<OsString>) -> Result<Command> {
        let mut command = self.environment.command(argv)?;
        (command.stdin, command.timeout) = (self.interactive, self.timeout);
        if self.tty {
            command.terminal = Some(terminal::size());
            command.env.insert(0, ("TERM".into(), terminal::kind().into()));
        }
        Ok(command)
    }
}
