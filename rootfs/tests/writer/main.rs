//! From layers to EROFS. Every image passes fsck.erofs, which `scripts/test` installs, and a reader of the tests' own.

mod accounts;
mod contents;
#[path = "../../../tests/fixtures/erofs.rs"]
mod erofs;
mod formats;
#[path = "../../../tests/fixtures/items.rs"]
mod items;
mod layers;
mod reading;
mod refusals;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use cinderbox_rootfs::{Builder, Result};
use tempfile::NamedTempFile;

use crate::erofs::{FILE, FOLDER, Inode, SYMLINK, Tree};
use crate::items::{Item, archive};

struct Image {
    file: NamedTempFile,
    bytes: Vec<u8>,
    tree: Tree,
}

impl Image {
    fn of(layers: &[&[Item]]) -> Self {
        Self::build(|builder| add(builder, layers))
    }

    fn build(fill: impl FnOnce(&mut Builder) -> Result<()>) -> Self {
        let file = NamedTempFile::new().unwrap();
        let mut builder = Builder::new(file.reopen().unwrap());
        fill(&mut builder).unwrap();
        builder.finish().unwrap();
        shell("fsck.erofs --extract \"$1\"", &[file.path()]);
        let bytes = fs::read(&file).unwrap();
        Self { tree: erofs::read(&bytes), file, bytes }
    }

    #[track_caller]
    fn at(&self, path: impl AsRef<[u8]>) -> &Inode {
        self.tree.get(path.as_ref()).unwrap_or_else(|| panic!("there is no {}", path.as_ref().escape_ascii()))
    }

    /// Everything but the root, as `folder/`, `link>target` or `file=contents`.
    fn outline(&self) -> String {
        let describe = |(path, inode): (&Vec<u8>, &Inode)| match inode.kind {
            FOLDER => format!("{}/", path.escape_ascii()),
            SYMLINK => format!("{}>{}", path.escape_ascii(), inode.data.escape_ascii()),
            _ => format!("{}={}", path.escape_ascii(), inode.data.escape_ascii()),
        };
        self.tree.iter().skip(1).map(describe).collect::<Vec<_>>().join(" ")
    }

    /// Asserts that fsck.erofs extracts the same as our reader finds. The image has only files, folders and links.
    fn assert_extracts(&self) {
        let out = tempfile::tempdir().unwrap();
        let root = out.path().join("root");
        shell("fsck.erofs --extract=\"$2\" --preserve-perms \"$1\"", &[self.file.path(), &root]);
        assert_eq!(shell("find \"$1\" -printf x", &[&root]).len(), self.tree.len());
        for (path, inode) in &self.tree {
            let path = root.join(OsStr::from_bytes(path));
            let found = path.symlink_metadata().unwrap();
            assert_eq!((found.mode(), found.mtime()), (inode.kind | inode.mode, inode.time.0), "{path:?}");
            match inode.kind {
                FILE => assert!(fs::read(&path).unwrap() == inode.data, "{path:?}"),
                SYMLINK => assert_eq!(path.read_link().unwrap().as_os_str().as_bytes(), inode.data),
                _ => {}
            }
        }
    }
}

fn add(builder: &mut Builder, layers: &[&[Item]]) -> Result<()> {
    layers.iter().try_for_each(|items| builder.add_layer(&mut &archive(items)[..]))
}

/// Runs a script that has to succeed. fsck.erofs 1.5 reports some faults only in words.
#[track_caller]
fn shell(script: &str, arguments: &[&Path]) -> Vec<u8> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("bash").args(["-ec", &script, "bash"]).args(arguments).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !stderr.contains("<E>"), "{script}: {stderr}");
    output.stdout
}
