//! Lets `user` use sudo without a password, for as long as the host grants that.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

const FOLDER: &str = "/etc/sudoers.d";
const FILE: &str = "/etc/sudoers.d/cinderbox-user";
const RULE: &[u8] = b"user ALL=(ALL:ALL) NOPASSWD: ALL\n";

#[derive(Default)]
pub struct Sudo {
    is_granted: bool,
}

impl Sudo {
    /// A template for starts with sudo has the rule already, so most starts change nothing.
    pub fn set(&mut self, is_granted: bool) -> io::Result<()> {
        if is_granted == self.is_granted { Ok(()) } else { self.change(is_granted) }
    }

    /// A guest that cannot be given the rule goes without. One that would keep it does not wake.
    #[cold]
    fn change(&mut self, is_granted: bool) -> io::Result<()> {
        let removed = fs::remove_file(FILE);
        if is_granted {
            let _ = fs::create_dir(FOLDER);
            let file = File::options().write(true).create_new(true).mode(0o440).open(FILE);
            let _ = file.and_then(|mut file| file.write_all(RULE));
        } else if fs::symlink_metadata(FILE).is_ok() {
            removed?;
        }
        self.is_granted = is_granted;
        Ok(())
    }
}
