//! `cinderbox --write-manuals DIR`, for packagers: man pages and shell completions, laid out as in `/usr/share`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cinderbox_sandbox::{Error, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::arguments::Arguments;

/// The folder, if that is the command line. clap does not know the option, so other commands pay nothing for it.
pub fn requested() -> Option<PathBuf> {
    match &std::env::args_os().collect::<Vec<_>>()[..] {
        [_, option, folder] if option == "--write-manuals" => Some(folder.into()),
        _ => None,
    }
}

pub fn write(share: &Path) -> Result<()> {
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let write_all = || -> io::Result<()> {
        clap_mangen::generate_to(Arguments::command(), folder("man/man1")?)?;
        for (shell, place, name) in [
            (Shell::Bash, "bash-completion/completions", "cinderbox"),
            (Shell::Zsh, "zsh/vendor-completions", "_cinderbox"),
            (Shell::Fish, "fish/vendor_completions.d", "cinderbox.fish"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "cinderbox", &mut script);
            fs::write(folder(place)?.join(name), script)?;
        }
        Ok(())
    };
    write_all().map_err(|error| Error::io(format_args!("write to {}", share.display()), &error))
}
