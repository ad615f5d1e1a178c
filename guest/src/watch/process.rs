//! What `/proc` says of a new process. Whatever has gone by then is left out.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use cinderbox_protocol::{MAX_COMMAND_LINE, Spawned};

use super::connector::Birth;

/// The lines up to `Uid:` fit, whatever the process is called.
const STATUS_LEN: usize = 512;

pub fn describe(birth: Birth) -> Spawned {
    let (Birth::Fork { pid, .. } | Birth::Exec { pid }) = birth;
    let mut process = Spawned { pid, ..Spawned::default() };
    match birth {
        Birth::Fork { parent, .. } => process.parent = Some(parent),
        Birth::Exec { .. } => {
            process.is_exec = true;
            // One byte more tells the host that there was more.
            let line = read(pid, "cmdline", MAX_COMMAND_LINE + 1);
            process.command_line = line.filter(|line| !line.is_empty()).map(Into::into);
            let program = fs::read_link(format!("/proc/{pid}/exe"));
            process.program = program.ok().map(|path| path.into_os_string().into_vec().into());
        }
    }
    let status = read(pid, "status", STATUS_LEN).unwrap_or_default();
    process.parent = process.parent.or_else(|| number(&status, b"PPid:", 0));
    process.uid = number(&status, b"Uid:", 1);
    process
}

fn read(pid: u32, name: &str, limit: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit);
    File::open(format!("/proc/{pid}/{name}")).ok()?.take(limit as u64).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn number(status: &[u8], key: &[u8], column: usize) -> Option<u32> {
    let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(key))?;
    str::from_utf8(line).ok()?.split_ascii_whitespace().nth(column)?.parse().ok()
}
