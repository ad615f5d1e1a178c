//! The `state` file: a checked header, then the manifest as CBOR.

use std::io::Read;
use std::ops::RangeInclusive;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::{
    ARCHITECTURE, Caps, CpuBaseline, Error, FORMAT_VERSION, Layer, Mount, PAGE, Result, Space, Table, WorkingSet,
    malformed,
};

const MAGIC: [u8; 8] = *b"CINDSNAP";
const HEADER_LEN: usize = 20;
const MIB: u64 = 1 << 20;

/// Everything about a snapshot but its pages and its image.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Manifest {
    #[n(0)]
    pub shape: Shape,
    #[n(1)]
    pub layers: Vec<Layer>,
    #[n(2)]
    pub memory: Table,
    #[n(3)]
    pub disk: Table,
    /// An encoded [`Machine`](crate::machine::Machine). Only the jailed monitor looks inside.
    /// It is empty if only the disk was kept.
    #[n(4)]
    pub machine: ByteVec,
    #[n(5)]
    pub guest: Guest,
    /// When it was saved, in seconds since 1970.
    #[n(6)]
    pub saved_at: u64,
    /// The pages in the layers that its save wrote.
    #[n(7)]
    pub added_pages: u64,
    /// Format 1 names none, and is for x86-64.
    #[n(8)]
    pub architecture: Option<String>,
}

/// The size of a machine, which a snapshot fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Shape {
    #[n(0)]
    pub cpus: u8,
    /// Bytes of memory.
    #[n(1)]
    pub memory: u64,
    /// Bytes of scratch disk.
    #[n(2)]
    pub disk: u64,
}

/// What a snapshot passes on unchanged to those that descend from it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Guest {
    #[n(0)]
    pub image: Image,
    /// The protocol version of the agent inside.
    #[n(1)]
    pub protocol: u32,
    #[n(2)]
    pub working_sets: Vec<WorkingSet>,
    /// The level to which its CPU was held at boot.
    #[n(3)]
    pub cpu_baseline: Option<CpuBaseline>,
    /// Whether a workspace has been copied into it.
    #[n(4)]
    pub has_workspace: Option<bool>,
    /// In the order of their disks.
    #[n(5)]
    pub mounts: Option<Vec<Mount>>,
}

/// The read-only disk, and how commands start in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Image {
    /// What it was called where the guest booted.
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub len: u64,
    #[n(2)]
    pub crc32: u32,
    /// `NAME=value` entries.
    #[n(3)]
    pub env: Vec<String>,
    #[n(4)]
    pub user: Option<String>,
    #[n(5)]
    pub workdir: Option<String>,
    /// What runs when no command is given.
    #[n(6)]
    pub command: Vec<String>,
    /// How many of those words are the ENTRYPOINT. The first release did not note it.
    #[n(7)]
    pub entrypoint_len: Option<usize>,
    /// What runs a RUN line in a build from this image.
    #[n(8)]
    pub shell: Option<Vec<String>>,
}

impl Guest {
    pub fn mounts(&self) -> &[Mount] {
        self.mounts.as_deref().unwrap_or_default()
    }
}

impl Image {
    /// ENTRYPOINT and CMD, if it is known where one ends.
    pub fn split_command(&self) -> Option<(&[String], &[String])> {
        self.command.split_at_checked(self.entrypoint_len.or(self.command.is_empty().then_some(0))?)
    }
}

impl Shape {
    pub const CPUS: RangeInclusive<u8> = 1..=32;
    pub const MEMORY: RangeInclusive<u64> = 64 * MIB..=512 << 30;
    pub const DISK: RangeInclusive<u64> = 16 * MIB..=1 << 40;
    /// Both sizes are multiples of this.
    pub const UNIT: u64 = MIB;

    pub fn pages(&self, space: Space) -> u64 {
        (if space == Space::Memory { self.memory } else { self.disk }) / PAGE
    }

    pub fn check(&self) -> Result<()> {
        let fits = |size: u64, range: RangeInclusive<u64>| range.contains(&size) && size.is_multiple_of(Self::UNIT);
        match Self::CPUS.contains(&self.cpus) && fits(self.memory, Self::MEMORY) && fits(self.disk, Self::DISK) {
            true => Ok(()),
            false => malformed(format!("no machine has the shape {self:?}")),
        }
    }
}

impl Manifest {
    /// The longest `state` file.
    pub const MAX_LEN: usize = 8 << 20;

    /// A snapshot keeps its format when it is exported or pushed, so that the release that saved it can read it.
    pub fn format(&self) -> u32 {
        if self.architecture.is_some() { FORMAT_VERSION } else { 1 }
    }

    /// Otherwise a start boots a new guest on its disk.
    pub fn has_memory(&self) -> bool {
        !self.machine.is_empty()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = minicbor::to_vec(self).expect("a Vec accepts every write");
        let len = u32::try_from(body.len()).unwrap_or(u32::MAX);
        let fields = [self.format(), len, crc32fast::hash(&body)].map(u32::to_le_bytes);
        [&MAGIC, fields.as_flattened(), &body].concat()
    }

    /// Reads a `state` file from the front of a longer stream.
    pub fn read_from(from: &mut impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        from.take(HEADER_LEN as u64).read_to_end(&mut bytes)?;
        if let Some(&len) = bytes.as_chunks().0.get(3).filter(|_| bytes.starts_with(&MAGIC)) {
            from.take(u64::from(u32::from_le_bytes(len)).min(Self::MAX_LEN as u64)).read_to_end(&mut bytes)?;
        }
        Self::from_bytes(&bytes)
    }

    /// Decodes a `state` file that nobody vouches for.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
            return Err(Error::Foreign);
        }
        let Some((header, body)) = bytes.split_first_chunk::<HEADER_LEN>() else {
            return Err(Error::Truncated("its state ends inside the header".into()));
        };
        let field = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let (version, len, crc32) = (field(2), field(3) as usize, field(4));
        match version {
            0 => return Err(Error::Foreign),
            1..=FORMAT_VERSION => {}
            _ => return Err(Error::TooNew(version)),
        }
        if len > Self::MAX_LEN - HEADER_LEN {
            return malformed(format!("its state is over the limit of {} bytes", Self::MAX_LEN));
        }
        if body.len() < len {
            return Err(Error::Truncated(format!("its state has {} of {len} bytes", body.len())));
        }
        if body.len() > len || crc32fast::hash(body) != crc32 {
            return Err(Error::Altered("its state".into()));
        }
        let mut manifest: Self = minicbor::decode(body).or_else(|error| malformed(error.to_string()))?;
        match manifest.architecture.as_deref() {
            _ if version == 1 => manifest.architecture = None,
            Some(ARCHITECTURE) => {}
            Some(other) => return Err(Error::Architecture(other.chars().take(40).collect())),
            None => return malformed("it names no architecture"),
        }
        manifest.check()?;
        Ok(manifest)
    }

    fn check(&self) -> Result<()> {
        self.shape.check()?;
        if self.guest.mounts().len() > if self.format() == 1 { 0 } else { Mount::MAX.into() } {
            return malformed("it has more mounts than its format allows");
        }
        let Caps { layers, extents } = Caps::FORMAT;
        if self.layers.len() > layers || self.memory.extents().len().max(self.disk.extents().len()) > extents {
            return malformed(format!("it has more than {layers} layers or {extents} extents"));
        }
        let (memory_pages, disk_pages) = (self.shape.pages(Space::Memory), self.shape.pages(Space::Disk));
        for (index, layer) in self.layers.iter().enumerate() {
            if layer.pages > memory_pages + disk_pages || self.layers[..index].iter().any(|seen| seen.id == layer.id) {
                return malformed(format!("{} is larger than the machine, or listed twice", layer.id.file_name()));
            }
        }
        self.memory.check(memory_pages, &self.layers)?;
        self.disk.check(disk_pages, &self.layers)?;
        self.guest.working_sets.iter().try_for_each(|set| set.check(memory_pages))
    }
}
