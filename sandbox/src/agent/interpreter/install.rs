//! Puts the interpreter's source, which is in `guest/interpreter`, into a guest and starts it there.

use std::sync::Arc;

use cinderbox_protocol::{Bytes, INTERPRETER_SOCKET, Start};

use crate::agent::{Connection, Process, Transport};
use crate::base::{Error, Result, one_line, to_bytes};
use crate::types::Ending;

macro_rules! sources {
    ($($name:literal,)*) => { [$([$name, include_str!(concat!("../../../../guest/interpreter/", $name))],)*] };
}

const INSTALLER: &str = include_str!("../../../../guest/interpreter/install.py");
/// Each file's name and text.
pub const SOURCES: &[[&str; 2]] = &sources![
    "__main__.py",
    "cinderbox_code/__init__.py",
    "cinderbox_code/caller.py",
    "cinderbox_code/charts.py",
    "cinderbox_code/context.py",
    "cinderbox_code/execution.py",
    "cinderbox_code/figures.py",
    "cinderbox_code/formats.py",
    "cinderbox_code/host.py",
    "cinderbox_code/ipython_shell.py",
    "cinderbox_code/kernel_process.py",
    "cinderbox_code/languages.py",
    "cinderbox_code/node_kernel.cjs",
    "cinderbox_code/plain_shell.py",
    "cinderbox_code/python_kernel.py",
    "cinderbox_code/reports.py",
    "cinderbox_code/server.py",
];

/// `env` has the `PATH` on which Python is. Any number of callers may do this at once.
pub fn install(transport: &Arc<dyn Transport>, env: &[Bytes]) -> Result<()> {
    let folder = INTERPRETER_SOCKET.rsplit_once('/').unwrap_or_default().0;
    let argv = ["python3", "-I", "-c", INSTALLER, folder].into_iter().chain(SOURCES.as_flattened().iter().copied());
    let env = env.iter().filter(|entry| entry.starts_with(b"PATH=") || entry.starts_with(b"LD_LIBRARY_PATH="));
    let start = Start { argv: argv.map(to_bytes).collect(), env: env.cloned().collect(), ..Start::default() };
    let connection = Connection::open(Arc::clone(transport))?;
    let process = Process::start(Arc::clone(transport), connection, None, start, Some(transport.timeout()))?;
    let mut said = [0; 2048];
    let report = process.wait(&mut std::io::sink(), &mut &mut said[..]);
    let cause = match (report.ending, report.error()) {
        _ if report.status == 0 => return Ok(()),
        (Ending::NotFound, _) => "it has no python3".into(),
        (_, Some(error)) => return Err(error.clone().prefixed("cannot start the interpreter")),
        _ => one_line(String::from_utf8_lossy(&said).trim_end_matches(['\0', '\n']).lines().last().unwrap_or_default()),
    };
    let remedy = "use an image that has Python 3.9 or later on its PATH, with the whole standard library";
    Err(Error::invalid(format!("the sandbox cannot run code: {cause}"), remedy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_is_installed() {
        let package = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest/interpreter/cinderbox_code");
        for entry in std::fs::read_dir(package).unwrap().flatten().filter(|entry| entry.path().is_file()) {
            let name = format!("cinderbox_code/{}", entry.file_name().display());
            assert!(SOURCES.iter().any(|[known, _]| *known == name), "{name}");
        }
    }
}
