//! What a guest boots from.

use std::fs::File;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{Contents, Guest, IMAGE_FILE, Manifest, Mount, Shape, Snapshot};

use super::Restore;
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::mounts::Attachment;
use crate::store::{Store, embedded, image};
use crate::types::Options;

const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0",
    // A panic reboots at once, and a reboot is a triple fault, which ends the monitor.
    "panic=-1",
    "reboot=t",
    // No device needs bounce buffers, and clearing 64 MiB of them would double a large guest's template.
    "swiotlb=noforce",
    // The watchdog wakes twice a second, and would take a restore for a broken clock.
    "tsc=nowatchdog",
    // The kernel would split its huge mappings, and reuse the padding between its sections for other data. Left
    // alone, its code and constants are whole huge pages that no clone writes to.
    "rodata=off",
    // Each of some hundred caches would begin with a slab of up to 32 KiB, most of which a boot never fills.
    "slab_max_order=1",
    // The driver would make an interface that nobody has asked for.
    "dummy.numdummies=0",
];

pub struct Boot {
    pub shape: Shape,
    pub kernel: File,
    pub image: File,
    pub guest: Guest,
    pub for_template: bool,
    /// Whether it may become a snapshot, and so needs every slot for mounts. Each costs the boot a little.
    pub can_be_saved: bool,
    pub mounts: Vec<Attachment>,
    /// Disks after those of the mounts, with no size. A restore has to give each an image.
    pub empty_disks: u8,
    /// The scratch disk of a sandbox that has died, for a guest that only shows its files.
    pub used_disk: Option<Contents>,
    /// The used disk is that of a guest that was shut down, so this one can go on with it.
    pub is_reboot: bool,
}

impl Boot {
    pub fn open(store: &Store, image_folder: &Path, shape: Shape, options: &Options) -> Result<Box<Self>> {
        let kernel = store.open_kernel(options.kernel.as_deref())?;
        let path = image_folder.join(IMAGE_FILE);
        let image = File::open(&path).on("open", &path)?;
        let info = image::info(image_folder)?;
        if image.metadata().on("inspect", &path)?.len() != info.len {
            let message = format!("the image {} is damaged", info.name);
            return Err(Error::new(ErrorKind::Host, message, image::remedy(&info.name)));
        }
        let protocol = cinderbox_protocol::VERSION;
        let guest = Guest {
            image: info,
            protocol,
            working_sets: Vec::new(),
            cpu_baseline: options.cpu_baseline,
            has_workspace: Some(false),
            mounts: None,
        };
        let (for_template, can_be_saved) = (!options.cold, !options.cold);
        Ok(Box::new(Self { for_template, can_be_saved, ..Self::new(shape, kernel, image, guest) }))
    }

    /// For a guest that has no mounts and will not be saved.
    pub fn new(shape: Shape, kernel: File, image: File, guest: Guest) -> Self {
        let (for_template, can_be_saved, mounts) = (false, false, Vec::new());
        let (empty_disks, used_disk, is_reboot) = (0, None, false);
        Self { shape, kernel, image, guest, for_template, can_be_saved, mounts, empty_disks, used_disk, is_reboot }
    }

    /// For a snapshot that has no memory. The guest gets the store's kernel, and this program's agent.
    pub fn on_disk_of(store: &Store, Restore { snapshot, new_mounts }: Restore) -> Result<Box<Self>> {
        Self::verify_programs(store, &Options::default())?;
        let Snapshot { manifest: Manifest { shape, mut guest, .. }, contents, image, mounts } = snapshot;
        guest.protocol = cinderbox_protocol::VERSION;
        // They have their links in the sandbox's folder already, so nobody asks where they are.
        let saved = guest.mounts.take().into_iter().flatten().zip(mounts);
        let saved = saved.map(|(mount, file)| Attachment { mount, file, source: PathBuf::new() });
        let (mounts, used_disk) = (saved.chain(new_mounts).collect(), Some(contents));
        let boot = Self::new(shape, store.open_kernel(None)?, image, guest);
        Ok(Box::new(Self { can_be_saved: true, mounts, used_disk, is_reboot: true, ..boot }))
    }

    /// How many slots for mounts its kernel is told of.
    pub fn mount_slots(&self) -> u8 {
        if self.can_be_saved { Mount::MAX } else { super::count(&self.mounts) + self.empty_disks }
    }

    /// Checks the kernel and the agent, for a guest that may be saved. No snapshot could show their damage later.
    pub fn verify_programs(store: &Store, options: &Options) -> Result<()> {
        embedded::remove_damaged(store);
        if options.kernel.is_some() { Ok(()) } else { store.verify_kernel() }
    }
}

/// With one vCPU the kernel patches out its lock prefixes, which is worth the time only if a template keeps them.
pub fn command_line(for_template: bool, quiet: bool, mount_slots: u8) -> String {
    let devices = cinderbox_vmm::device_arguments(mount_slots);
    let mut words = [KERNEL_ARGUMENTS, &[&devices]].concat();
    words.extend((!for_template).then_some("noreplace-smp"));
    words.extend(quiet.then_some("quiet"));
    words.join(" ")
}
