//! The commands on snapshots.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use cinderbox_sandbox::{Error, ErrorKind, ImageOptions, Result, Store, format_size};
use clap::Subcommand;
use rustix::fs::{AtFlags, CWD};

use crate::arguments::Format;
use crate::{images, output};

#[derive(Subcommand)]
pub enum Action {
    /// Save a sandbox's memory, processes and disk; the sandbox goes on
    Save(crate::save::Arguments),
    /// List snapshots
    #[command(alias = "list")]
    Ls(Format),
    /// Describe a snapshot, as JSON
    Inspect {
        snap: String,
        #[command(flatten)]
        format: Format,
    },
    /// Check every byte of snapshots against its checksum
    Verify {
        #[arg(required = true, value_name = "SNAP")]
        snaps: Vec<String>,
    },
    /// Remove snapshots; what came from them stays whole
    Rm {
        #[arg(required = true, value_name = "SNAP")]
        snaps: Vec<String>,
    },
    /// Write a snapshot and its image to one compressed file, or to - for standard output
    Export {
        snap: String,
        file: PathBuf,
        /// Include its mounts' images, which the other store must have otherwise
        #[arg(long)]
        with_mounts: bool,
    },
    /// Check an exported file, or - for standard input, and store it as a snapshot
    Import { file: PathBuf, snap: String },
    /// Send a snapshot and its image to an OCI registry, and print its name by digest
    Push {
        snap: String,
        /// [HOST[:PORT]/]NAME[:TAG]
        #[arg(value_name = "REF")]
        reference: String,
        /// Use no TLS; a registry on loopback does not need this
        #[arg(long)]
        plain_http: bool,
        /// Include its mounts' images, which the other store must have otherwise
        #[arg(long)]
        with_mounts: bool,
    },
    /// Get a snapshot from an OCI registry, unless SNAP is that snapshot already
    Pull {
        /// [HOST[:PORT]/]NAME[:TAG][@DIGEST]
        #[arg(value_name = "REF")]
        reference: String,
        snap: String,
        /// Use no TLS; a registry on loopback does not need this
        #[arg(long)]
        plain_http: bool,
    },
}

pub fn perform(action: Action) -> Result<u8> {
    let store = Store::open()?;
    match action {
        Action::Save(arguments) => crate::save::run(&store, &arguments)?,
        Action::Ls(format) => list(&store, format)?,
        Action::Inspect { snap, .. } => output::print_json(&store.snapshot(&snap)?)?,
        Action::Verify { snaps } => {
            let verify =
                |snap: &str| store.verify_snapshot(snap).and_then(|()| output::print(format_args!("{snap}: ok")));
            return Ok(crate::for_each(&snaps, verify));
        }
        Action::Rm { snaps } => return Ok(crate::for_each(&snaps, |snap| store.remove_snapshot(snap))),
        Action::Export { snap, file, with_mounts } => {
            let mut options = ImageOptions::default();
            options.with_mounts = with_mounts;
            export(&store, &snap, &file, &options)?;
        }
        Action::Import { file, snap } if file == Path::new("-") => store.import_snapshot(io::stdin().lock(), &snap)?,
        Action::Import { file, snap } => {
            let opened =
                File::open(&file).map_err(|error| Error::io(format_args!("open {}", file.display()), &error))?;
            store.import_snapshot(opened, &snap)?;
        }
        Action::Push { snap, reference, plain_http, with_mounts } => {
            output::print(images::with_bar(|mut options, _| {
                options.with_mounts = with_mounts;
                options.plain_http = plain_http;
                store.push_snapshot(&snap, &reference, &options)
            })?)?
        }
        Action::Pull { reference, snap, plain_http } => images::with_bar(|mut options, _| {
            options.plain_http = plain_http;
            store.pull_snapshot(&reference, &snap, &options)
        })?,
    }
    Ok(0)
}

/// A damaged snapshot is a warning, and does not hide the others.
fn list(store: &Store, format: Format) -> Result<()> {
    let mut snapshots = Vec::new();
    for name in store.snapshots()? {
        match store.snapshot(&name) {
            Ok(info) => snapshots.push(info),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => output::complain(error),
        }
    }
    if format.json {
        return output::print_json(&snapshots);
    }
    let rows = snapshots.into_iter().map(|info| {
        let [memory, added, total] = [info.memory_bytes, info.added_bytes, info.total_bytes].map(format_size);
        [info.name, info.image, info.cpus.to_string(), memory, added, total, output::age(info.saved_at)]
    });
    output::print_table(["NAME", "IMAGE", "CPUS", "MEMORY", "ADDED", "TOTAL", "AGE"], rows)
}

/// A file appears whole or not at all, and for its owner alone: it holds the guest's memory.
fn export(store: &Store, snap: &str, path: &Path, content: &ImageOptions) -> Result<()> {
    let failed = |error: io::Error| Error::io(format_args!("write {}", path.display()), &error);
    if let Some(stream) = crate::record::inherited_stream(path).transpose().map_err(failed)? {
        if stream.is_terminal() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "an export is not for a terminal",
                "redirect it, or name a file",
            ));
        }
        return store.export_snapshot_with(snap, stream, content);
    }
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return store.export_snapshot_with(snap, File::options().write(true).open(path).map_err(failed)?, content);
    }
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let draft =
        path.with_file_name(format!(".cinderbox-export-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()));
    let mut options = File::options();
    options.write(true).mode(0o600);
    // Where the file system allows it, the file has no name until it is whole, so a kill leaves nothing.
    let unnamed = options.clone().custom_flags(libc::O_TMPFILE).open(path.with_file_name(".")).ok();
    let is_unnamed = unnamed.is_some();
    let file = unnamed.map_or_else(|| options.create_new(true).open(&draft), Ok).map_err(failed)?;
    let finish = || {
        file.sync_all()?;
        if is_unnamed {
            rustix::fs::linkat(
                CWD,
                format!("/proc/self/fd/{}", file.as_raw_fd()),
                CWD,
                &draft,
                AtFlags::SYMLINK_FOLLOW,
            )?;
        }
        fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    store
        .export_snapshot_with(snap, &file, content)
        .and_then(|()| finish().map_err(failed))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
