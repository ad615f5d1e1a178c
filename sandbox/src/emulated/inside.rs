//! This program's copy in the emulated host.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use cinderbox_snapshot::{STATE_FILE, read_manifest};

use super::channel::{self, News, Order, Task};
use crate::agent::Process;
use crate::base::{Context, Result};
use crate::instance::{Resolved, Resolver};
use crate::store::Store;
use crate::types::{Command, Options, Report};
use crate::vm::Source;

/// Where the copy is, which is also how it knows its part.
pub const PROGRAM: &str = "/cinderbox-emulated";
pub const STORE: &str = "/run/cinderbox";
const CHANNEL: &str = "/dev/channel";

pub fn main() -> ! {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let Err(error) = serve().on("use", CHANNEL.as_ref()) else { std::process::exit(0) };
    let _ = writeln!(io::stderr(), "cinderbox: {error}");
    std::process::exit(125)
}

fn serve() -> io::Result<()> {
    let mut port = File::options().read(true).write(true).open(CHANNEL)?;
    let (options, command) = channel::receive::<Task>(&mut port)?.unpack();
    let (mut orders, (proceed, may_proceed), (signal, signals)) = (port.try_clone()?, mpsc::channel(), mpsc::channel());
    thread::spawn(move || {
        while let Ok(order) = channel::receive(&mut orders) {
            match order {
                Order::Proceed => _ = proceed.send(()),
                Order::Signal(number, to_group) => _ = signal.send((number, to_group)),
            }
        }
    });
    let report = match start(&options, &command, &mut port, &may_proceed) {
        Ok(process) => {
            channel::send(&mut port, &News::Started)?;
            attend(process, signals)?
        }
        Err(error) => Report::from(&error),
    };
    channel::send(&mut port, &News::Ended(report.into()))?;
    // Closing the port would drop what is still queued in it.
    may_proceed.recv().map_err(io::Error::other)
}

fn start(options: &Options, command: &Command, port: &mut File, may_proceed: &mpsc::Receiver<()>) -> Result<Process> {
    let store = Store::at(STORE)?;
    let Resolved { folder, source, .. } = Resolver::new(&store, options).resolve()?;
    // The files that came from outside are symbolic links.
    let is_new_template = matches!(source, Source::Restore(_)) && !folder.join(STATE_FILE).is_symlink();
    hand_back(is_new_template.then_some(&folder), port).to("hand the template back")?;
    may_proceed.recv().map_err(io::Error::other).to("hand the template back")?;
    store.run(options, command)
}

fn hand_back(template: Option<&Path>, port: &mut File) -> io::Result<()> {
    let name = template.and_then(Path::file_name).map(|name| name.to_string_lossy().into());
    channel::send(port, &News::Prepared(name))?;
    let Some(folder) = template else { return Ok(()) };
    let layers = read_manifest(folder).map_err(io::Error::other)?.layers;
    for name in [STATE_FILE.into()].into_iter().chain(layers.iter().map(|layer| layer.id.file_name())) {
        pump(File::open(folder.join(name))?, port)?;
    }
    Ok(())
}

fn attend(mut process: Process, signals: mpsc::Receiver<(u8, bool)>) -> io::Result<Report> {
    let control = process.control();
    thread::spawn(move || {
        for (number, to_group) in signals {
            let _ = if to_group { control.signal_group(number.into()) } else { control.signal(number.into()) };
        }
    });
    if let Some(mut input) = process.take_input() {
        thread::spawn(move || pump(io::stdin(), &mut input));
    }
    // Rust's own standard output would hold an unfinished line back.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok(process.wait(&mut stdout, &mut io::stderr()))
}

/// Copies in large pieces, since each system call is slow here.
fn pump(from: impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut from = BufReader::with_capacity(256 << 10, from);
    loop {
        let chunk = from.fill_buf()?;
        let len @ 1.. = chunk.len() else { return Ok(()) };
        to.write_all(chunk)?;
        from.consume(len);
    }
}
