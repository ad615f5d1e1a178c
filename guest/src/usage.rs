//! What the guest uses, for the host's metrics.

use cinderbox_protocol::GuestUsage;

use crate::error::{Context, Error, Result};

#[cold]
pub fn measure() -> Result<GuestUsage> {
    let read = |path| std::fs::read_to_string(path).or_cannot(format_args!("read {path}"));
    let (cpu, memory) = (read("/proc/stat")?, read("/proc/meminfo")?);
    let disk = rustix::fs::statvfs(c"/").or_cannot("measure the disk")?;
    let text = format!("{cpu}{memory}disk {} {} {}", disk.f_frsize, disk.f_blocks, disk.f_bfree);
    GuestUsage::parse(&text).ok_or_else(|| Error::other("/proc lacks the kernel's figures"))
}
