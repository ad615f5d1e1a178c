//! Why the monitor could not start or go on.

use std::fmt::{self, Display};

use minicbor::{Decode, Encode};

/// What is at fault, from which the supervisor chooses a remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Cause {
    /// KVM or the host's kernel refused something.
    #[n(0)]
    Host,
    /// The file to boot is no kernel.
    #[n(1)]
    Kernel,
    /// The kernel does not fit the guest's memory.
    #[n(2)]
    Memory,
    /// The saved state is not valid.
    #[n(3)]
    State,
    /// The saved state needs something that this host's CPU lacks.
    #[n(4)]
    Cpu,
    /// The guest broke the rules of a device.
    #[n(5)]
    Guest,
    /// The host denies a layer of a strict jail.
    #[n(6)]
    Jail,
    /// The host's CPU is below the baseline.
    #[n(7)]
    Baseline,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Error {
    #[n(0)]
    pub cause: Cause,
    #[n(1)]
    pub message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Cause {
    pub(crate) fn error(self, message: impl Display) -> Error {
        Error { cause: self, message: message.to_string() }
    }
}

pub(crate) trait Context<T>: Sized {
    /// Says that `cause` is why the monitor could not do `action`.
    fn blame(self, cause: Cause, action: &str) -> Result<T>;

    fn host(self, action: &str) -> Result<T> {
        self.blame(Cause::Host, action)
    }
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn blame(self, cause: Cause, action: &str) -> Result<T> {
        self.map_err(|error| cause.error(format!("cannot {action}: {error}")))
    }
}
