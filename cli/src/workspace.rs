//! `cinderbox diff` and `cinderbox apply`.

use std::io::{self, Write};

use cinderbox_sandbox::{ErrorKind, Result, Store};

use crate::output;

/// The status when a file changed on both sides.
const CONFLICT: u8 = 1;

pub fn diff(name: &str) -> Result<u8> {
    let changes = Store::open()?.sandbox(name)?.diff(&mut Patch(io::stdout()))?;
    let Some(conflicts) = changes.describe_conflicts() else { return Ok(0) };
    output::complain(format_args!("{conflicts}\n  `apply` will refuse, and this patch would undo the host's side"));
    Ok(CONFLICT)
}

pub fn apply(name: &str) -> Result<u8> {
    match Store::open()?.sandbox(name)?.apply() {
        Ok(changes) => {
            let [added, changed, removed] = [changes.added, changes.changed, changes.removed].map(|list| list.len());
            output::print(format_args!("{added} added, {changed} changed, {removed} removed")).map(|()| 0)
        }
        Err(error) if error.kind() == ErrorKind::Conflict => {
            output::complain(error);
            Ok(CONFLICT)
        }
        Err(error) => Err(error),
    }
}

/// A reader that has seen enough is no error.
struct Patch(io::Stdout);

impl Write for Patch {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write_all(bytes) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(bytes.len()),
        }
    }

    /// A patch ends with a line feed, which flushes standard output.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
