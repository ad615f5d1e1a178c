//! Plain values: what to run, on what machine and with which grants, and how it went.

mod check;
mod command;
mod denial;
mod mount;
mod options;
pub mod policy;
mod report;
mod save;
mod setters;
mod trace;
mod transfer;
mod update;

pub use self::check::{Check, Verdict};
pub(crate) use self::command::SET_USER;
pub use self::command::{Command, TerminalSize};
pub use self::denial::NetworkDenial;
pub use self::mount::Mount;
pub use self::options::{ApplyOptions, Options, Settings};
pub(crate) use self::options::{DEFAULT_IMAGE, Diagnostics, Limits};
pub use self::policy::{Grants, GrantsInfo, Policy, Port, Rule, Secret};
pub use self::report::{Applied, Bundle, Ending, Jail, Origin, Phases, Report, Usage};
pub(crate) use self::report::{milliseconds, optional_milliseconds};
pub use self::save::SaveOptions;
pub use self::trace::{Measurements, Moment, Span, Trace};
pub use self::transfer::{OutputOutcome, OutputReport, Transfer};
pub use self::update::Update;
