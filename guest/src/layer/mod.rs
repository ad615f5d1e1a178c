//! The agent's program as a command, for builds and commits. It runs only in a guest that is then thrown away.

mod changes;
mod export;
mod mounts;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cinderbox_protocol::layer::{CHANGES, FOLDER, HIDDEN, MOUNT};
use rustix::mount::MountFlags;

use self::export::Export;
use crate::boot::SCRATCH_DISK;
use crate::error::{Context, Error, Result};

#[cold]
#[inline(never)]
pub fn main() -> ! {
    let Err(error) = run(&std::env::args_os().skip(1).collect::<Vec<_>>()) else { std::process::exit(0) };
    eprintln!("{}", error.message);
    std::process::exit(1)
}

fn run(arguments: &[OsString]) -> Result<()> {
    let is_in_a_guest = fs::read_link("/proc/1/exe")
        .is_ok_and(|init| init.as_os_str().as_bytes().starts_with(b"/init"))
        && rustix::process::getppid().is_some_and(|parent| parent.is_init());
    match arguments {
        _ if !is_in_a_guest => Err(Error::other("this program runs only in a cinderbox guest")),
        [action, mounts @ ..] if action == MOUNT => mounts::mount_all(mounts),
        [action, name] if action == FOLDER => {
            let folder = bare_root()?.join(HIDDEN).join(name);
            export(None, |export| export.tree(&folder, Path::new("")))
        }
        [action, ca @ ..] if action == CHANGES => {
            kill_the_others();
            let (root, scratch) = (bare_root()?, scratch_disk()?);
            export(ca.first().map(OsString::as_os_str), |export| changes::write(export, &root, &scratch))
        }
        _ => Err(Error::other("it has no such action")),
    }
}

fn export(ca_pem: Option<&OsStr>, fill: impl FnOnce(&mut Export) -> Result<()>) -> Result<()> {
    let stdout = rustix::io::dup(rustix::stdio::stdout()).or_cannot("open the output")?;
    let mut output = BufWriter::with_capacity(256 << 10, File::from(stdout));
    fill(&mut Export::new(&mut output, ca_pem.map(OsStr::as_bytes))?)?;
    output.flush().or_cannot("write the layer")
}

fn kill_the_others() {
    // SAFETY: it takes no pointer. It spares this process and the agent.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}

/// The root file system, without what is mounted on it.
fn bare_root() -> Result<PathBuf> {
    let folder = mount_point("root")?;
    rustix::mount::mount_bind("/", &folder).or_cannot("bind the root")?;
    Ok(folder)
}

/// The mount that the overlay uses is out of reach, but a second one shares its state.
fn scratch_disk() -> Result<PathBuf> {
    let folder = mount_point("scratch")?;
    rustix::mount::mount(SCRATCH_DISK, &folder, "ext4", MountFlags::NOATIME, c"")
        .or_cannot("mount the scratch disk")?;
    Ok(folder)
}

fn mount_point(name: &str) -> Result<PathBuf> {
    let folder = PathBuf::from(format!("/dev/.{name}-{}", std::process::id()));
    fs::create_dir(&folder).or_cannot(format_args!("create {}", folder.display()))?;
    Ok(folder)
}
