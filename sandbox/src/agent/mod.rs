//! The client of the guest's agent, which is as hostile as the rest of the guest.
//!
//! A [`Transport`] leads to one agent. Every request goes over a [`Connection`] of its own.

pub mod background;
mod connection;
pub mod copy;
pub mod denials;
mod execution;
mod files;
mod input;
#[doc(hidden)]
pub mod interpreter;
mod job;
pub mod port;
mod process;
mod socket;
pub mod time_limit;
mod transfers;
mod transport;
pub mod usage;

use cinderbox_protocol::{Granted, Request, Wake};

pub use self::background::{Detached, JobLog, JobOutput, JobRecord};
pub use self::connection::{Connection, Frame, refusal};
pub use self::copy::Copied;
pub use self::denials::Notice;
pub use self::execution::ExitCallback;
pub use self::files::{FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files, Watcher};
pub use self::input::Input;
pub use self::job::{Follower, Job, JobEvent, JobInfo};
pub use self::process::{Control, Output, Process};
pub use self::socket::TimedSocket;
pub use self::transfers::{Inputs, Outputs};
pub use self::transport::{Dialler, Transport, describe_symptom, unexpected};
use crate::base::{now, random};
use crate::types::Limits;

/// The request that gives a guest the time, fresh randomness, its name, its limit and its grants.
pub fn wake_request(hostname: &str, limits: &Limits, network: Option<Granted>) -> Request {
    Request::Wake(Wake {
        time_ns: now().as_nanos().try_into().unwrap_or(u64::MAX),
        entropy: random::<32>().to_vec().into(),
        hostname: hostname.into(),
        max_processes: limits.pids,
        network,
        sudo: limits.sudo,
    })
}
