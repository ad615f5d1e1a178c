//! The agent: PID 1 of every guest. It [boots](boot) a normal Linux environment and then [serves](server) the host.
//!
//! After a restore, each page that the agent touches and each packet that it sends delays the user's command.
//! So one thread does everything, prepares a command's resources ahead, and cleans up after the host has its answer.
//! Only a [transfer] of files and a [watch] for the audit log get threads of their own.

mod boot;
mod cgroup;
mod command;
mod connection;
mod error;
mod events;
mod files;
mod fragments;
mod identity;
mod launch;
mod layer;
mod memory;
mod network;
mod server;
mod streams;
mod sudo;
mod table;
mod transfer;
mod trust;
mod usage;
mod vsock;
mod watch;

use std::convert::Infallible;
use std::fmt::Display;

use error::Result;

fn main() {
    // Anywhere else, formatting /dev/vdb would destroy somebody's data.
    if !rustix::process::getpid().is_init() {
        layer::main();
    }
    std::panic::set_hook(Box::new(|panic| die(panic)));
    let Err(error) = run();
    die(&error.message)
}

fn run() -> Result<Infallible> {
    let identity = boot::boot()?;
    let memory = memory::Budget::measure();
    let workload = cgroup::Workload::create(memory.workload)?;
    let listener = vsock::listen(memory.stream_buffer)?;
    let server = server::Server::new(listener, identity, workload, memory.stream_buffer)?;
    vsock::knock(cinderbox_protocol::READY_PORT);
    server.run()
}

/// Ends the guest: the kernel panics when PID 1 exits, and the host then shows the console.
fn die(cause: &dyn Display) -> ! {
    eprintln!("cinderbox-guest: {cause}");
    // The kernel's panic would cut off whatever the serial port has yet to send.
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
    std::process::exit(1)
}
