//! Direct kernel boot, by the 64-bit protocol of Linux's `Documentation/arch/x86/boot.rst`.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::{PAGE, Shape};
use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{self, Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use crate::error::{Cause, Context, Result};
use crate::{layout, mptable, to_usize};

/// Flat 64-bit code at selector 0x10, and flat data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// Puts the kernel and all that it expects into memory, and returns its entry point.
pub fn load(
    memory: &GuestMemoryMmap,
    shape: Shape,
    kernel: File,
    mut initramfs: File,
    command_line: &str,
    mount_slots: u8,
) -> Result<u64> {
    let (entry, kernel_end) = load_kernel(memory, kernel)?;

    let initramfs_len = initramfs.seek(SeekFrom::End(0)).host("read the agent")?;
    let initramfs_start = shape.memory.min(layout::HOLE.start).saturating_sub(initramfs_len) / PAGE * PAGE;
    if initramfs_start < kernel_end {
        return Err(Cause::Memory.error("the kernel and the agent do not fit the guest's memory"));
    }

    initramfs.rewind().host("read the agent")?;
    let read = memory.read_exact_volatile_from(GuestAddress(initramfs_start), &mut initramfs, to_usize(initramfs_len));
    read.host("read the agent")?;

    let low = |value: u64| u32::try_from(value).expect("it lies below the hole");
    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = low(layout::COMMAND_LINE);
    params.hdr.ramdisk_image = low(initramfs_start);
    params.hdr.ramdisk_size = low(initramfs_len);
    for range in std::iter::once(0..layout::MP_TABLE).chain(layout::physical(layout::HIGH_MEMORY..shape.memory)) {
        let usable = boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: 1 };
        params.e820_table[usize::from(params.e820_entries)] = usable;
        params.e820_entries += 1;
    }

    let parts: [(u64, &[u8]); 5] = [
        (layout::GDT, GDT.as_bytes()),
        (layout::BOOT_PARAMS, params.as_slice()),
        (layout::PAGE_TABLES, &identity_map()),
        (layout::COMMAND_LINE, command_line.as_bytes()),
        (layout::MP_TABLE, &mptable::build(shape.cpus, mount_slots)),
    ];
    for (address, bytes) in parts {
        memory.write_slice(bytes, GuestAddress(address)).host("write the boot tables")?;
    }
    Ok(entry)
}

/// Returns the entry point and the first address after the kernel.
fn load_kernel(memory: &GuestMemoryMmap, mut kernel: File) -> Result<(u64, u64)> {
    const ELF_64: &[u8] = b"\x7fELF\x02";
    const EXECUTABLE_FOR_X86_64: [u8; 4] = [2, 0, 62, 0];
    let mut header = [0; 20];
    if kernel.read_exact_at(&mut header, 0).is_err()
        || !header.starts_with(ELF_64)
        || header[16..] != EXECUTABLE_FOR_X86_64
    {
        return Err(Cause::Kernel.error("it is not an uncompressed x86-64 Linux kernel"));
    }
    match Elf::load(memory, None, &mut kernel, Some(GuestAddress(layout::HIGH_MEMORY))) {
        Ok(loaded) => Ok((loaded.kernel_load.0, loaded.kernel_end)),
        Err(loader::Error::Elf(loader::elf::Error::ReadKernelImage)) => {
            Err(Cause::Kernel.error("it is cut short, or does not fit the guest's memory"))
        }
        Err(error) => Err(Cause::Kernel.error(error)),
    }
}

/// Page tables that map the first GiB onto itself.
fn identity_map() -> Vec<u8> {
    const PRESENT_WRITABLE: u64 = 0x3;
    const HUGE: u64 = 0x80;
    let mut tables = [[0u64; 512]; 3];
    tables[0][0] = (layout::PAGE_TABLES + PAGE) | PRESENT_WRITABLE;
    tables[1][0] = (layout::PAGE_TABLES + 2 * PAGE) | PRESENT_WRITABLE;
    for (index, entry) in (0..).zip(&mut tables[2]) {
        *entry = index << 21 | PRESENT_WRITABLE | HUGE;
    }
    tables.as_bytes().to_vec()
}

/// Puts the first vCPU in long mode at `entry`. The kernel starts the others itself.
pub fn enter_at(vcpu: &VcpuFd, entry: u64) -> Result<()> {
    const CR0_PROTECTED_PAGING: u64 = 1 | 1 << 4 | 1 << 5 | 1 << 31;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };

    let mut sregs = vcpu.get_sregs().host("read the vCPU's registers")?;
    sregs.gdt = kvm_dtable { base: layout::GDT, limit: 4 * 8 - 1, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    // Intel enters a guest in long mode only with a busy 64-bit task state segment.
    sregs.tr = kvm_segment { limit: 0xffff, type_: 0xb, present: 1, ..Default::default() };
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) =
        (CR0_PROTECTED_PAGING, layout::PAGE_TABLES, CR4_PAE, EFER_LONG_MODE);
    vcpu.set_sregs(&sregs).host("put the vCPU in long mode")?;

    let regs =
        kvm_regs { rip: entry, rsi: layout::BOOT_PARAMS, rsp: layout::BOOT_STACK, rflags: 2, ..Default::default() };
    vcpu.set_regs(&regs).host("set the vCPU's entry point")
}
