//! `run --emulate`, and `CINDERBOX_EMULATE`.

use cinderbox_sandbox::{Command, Error, ErrorKind, Options, Report, Result, Store, emulated};

use crate::output::{self, Spinner};
use crate::signals;

const VARIABLE: &str = "CINDERBOX_EMULATE";

/// Whether the `flag` or the variable asks for the emulator.
pub fn is_wanted(flag: bool) -> Result<bool> {
    match std::env::var_os(VARIABLE).unwrap_or_default().to_str() {
        Some("" | "0") => Ok(flag),
        Some("1") => Ok(true),
        _ => Err(Error::new(ErrorKind::Invalid, format!("{VARIABLE} is not valid"), "set it to 1 or 0")),
    }
}

/// For an `action` that needs KVM itself.
pub fn refuse(action: &str) -> Result<()> {
    if !is_wanted(false)? {
        return Ok(());
    }
    let message = format!("`cinderbox {action}` cannot be emulated, and {VARIABLE} is set");
    Err(Error::new(ErrorKind::Invalid, message, "use `cinderbox run`, or unset it on a host with KVM"))
}

pub fn run(mut options: Options, command: &Command) -> Result<Report> {
    emulated::check(&options, command)?;
    output::complain("emulating: this is 10 to 40 times slower, and QEMU's emulator is no security boundary");
    crate::run::mention_unused_input(command);
    let spinner = Spinner::follow(&mut options);
    emulated::run(&Store::open()?, &options, command, |to_command| {
        drop(spinner);
        signals::forward_with(move |signal, to_group| to_command.send(signal, to_group), false)
    })
}
