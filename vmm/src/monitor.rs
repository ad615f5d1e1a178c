//! The monitor's main thread: it takes the launch, and then serves devices and commands from one event loop.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use cinderbox_snapshot::{PAGE, scratch};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::Kvm;

use crate::control::{self, Command, Event, Launch, Origin, Paging};
use crate::cpu::Vcpus;
use crate::error::{Cause, Context, Result};
use crate::fault_around::FaultAround;
use crate::layout::Slot;
use crate::machine::{CopyAhead, Machine};
use crate::pagemap::Pagemap;
use crate::seccomp::{self, Stage};
use crate::virtio::Vsock;
use crate::{core_scheduling, jail, measure, report};

/// What woke the loop. The doorbells are numbered by their [`Slot`].
const CONTROL: u32 = 100;
const VSOCK_SOCKETS: u32 = 101;
const COPY_AHEAD: u32 = 102;

/// Runs as the whole of a process whose standard input is the control socket, until that socket closes.
pub fn main() -> ! {
    // SAFETY: nothing else in this process uses its standard input.
    let socket: &'static UnixStream = Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(0) }));
    report::direct_to(socket);
    let Err(error) = run(socket);
    report::exit(&Event::Failed(error))
}

fn run(socket: &'static UnixStream) -> Result<std::convert::Infallible> {
    let entered = measure::ticks();
    let pagemap = Pagemap::open().host("open /proc/self/pagemap")?;
    // A second arena would cost each thread a mapping, and system calls that the filters do not allow.
    // SAFETY: this only tunes the allocator, and no other thread exists yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let (command, files) = next_command(socket);
    let (terms, memory, disk) = match &command {
        Command::Launch(launch) => {
            let map = if launch.keeps_scratch { scratch::map_pages(launch.shape.disk) * PAGE } else { 0 };
            (launch.jail, launch.shape.memory, launch.shape.disk.saturating_add(map))
        }
        _ => Default::default(),
    };
    if matches!(&command, Command::Launch(launch) if launch.measure) {
        measure::begin(entered);
    }
    let learns =
        matches!(&command, Command::Launch(Launch { origin: Origin::Restore { paging: Paging::Learning(_), .. }, .. }));
    let fault_around = learns.then(FaultAround::open).and_then(std::io::Result::ok);
    measure::step("receive the launch");
    let layers = jail::enter(terms, memory, disk)?;
    measure::step("jail: user, namespaces, Landlock");
    seccomp::confine(Stage::Setup)?;
    measure::step("jail: set-up filter");
    let Command::Launch(launch) = command else { report::exit(&Event::Running(layers)) };

    let mut files = files.into_iter();
    let kvm = files.next().ok_or_else(|| Cause::Host.error("/dev/kvm did not arrive"))?;
    // SAFETY: the descriptor is owned, and handed over.
    let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
    let (machine, vcpus, paused) = Machine::new(launch, &kvm, files, pagemap, fault_around)?;
    drop(kvm);
    core_scheduling::request(terms.strict)?;

    let mut events = EventManager::new_with_capacity(8).host("create the event loop")?;
    events.add_subscriber(Monitor { socket, machine, vcpus, copy_ahead: None });
    measure::step("event loop");
    seccomp::confine(Stage::Main)?;
    measure::step("jail: main filter");
    measure::finish();
    report::send(&Event::Running(layers));
    // Commands that wait already get their turn first, so that the guest wakes to find its work.
    events.run_with_timeout(0).host("wait for events")?;
    drop(ManuallyDrop::into_inner(paused));
    loop {
        events.run().host("wait for events")?;
    }
}

fn next_command(socket: &UnixStream) -> (Command, Vec<OwnedFd>) {
    match control::receive(socket) {
        Ok(Some(command)) => command,
        _ => report::exit_silently(),
    }
}

struct Monitor {
    socket: &'static UnixStream,
    machine: Machine,
    vcpus: Vcpus,
    copy_ahead: Option<CopyAhead>,
}

impl MutEventSubscriber for Monitor {
    fn init(&mut self, ops: &mut EventOps) {
        // Each write to an eventfd is an edge, so the doorbells never need to be read.
        let doorbell = |slot: Slot| {
            let events = EventSet::IN | EventSet::EDGE_TRIGGERED;
            Events::with_data(self.machine.bus.transport(slot).doorbell(), slot.index().into(), events)
        };
        let others = [
            Events::with_data(self.socket, CONTROL, EventSet::IN),
            Events::with_data_raw(self.machine.vsock.sockets().as_raw_fd(), VSOCK_SOCKETS, EventSet::IN),
        ];
        for source in self.machine.slots().map(doorbell).chain(others) {
            if let Err(error) = ops.add(source).host("watch for events") {
                report::exit(&Event::Failed(error));
            }
        }
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        let result = match events.data() {
            CONTROL => self.obey(next_command(self.socket), ops),
            COPY_AHEAD => self.copy_ahead(ops),
            VSOCK_SOCKETS => {
                self.machine.vsock.poll_sockets();
                self.machine.serve(Slot::Vsock)
            }
            index => self.machine.serve(Slot::with_index(index.into()).expect("it is a doorbell's number")),
        };
        if self.machine.bus.is_drowsy.swap(false, Ordering::SeqCst) {
            self.machine.share_unchanged(&self.vcpus.pause());
            // SAFETY: this only returns free parts of the heap to Linux.
            unsafe { libc::malloc_trim(0) };
        }
        if let Err(error) = result {
            self.machine.bus.end(&Event::Failed(error));
        }
    }
}

impl Monitor {
    fn obey(&mut self, (command, files): (Command, Vec<OwnedFd>), ops: &mut EventOps) -> Result<()> {
        let mut files = files.into_iter();
        match (command, files.next()) {
            (Command::Connect { port, is_watched }, socket) => connect(&mut self.machine, port, is_watched, socket),
            (Command::CopyAhead, Some(stream)) => {
                self.end_copy_ahead(ops)?;
                let copy = self.copy_ahead.insert(self.machine.begin_copy_ahead(stream.into())?);
                ops.add(Events::with_data(copy.stream(), COPY_AHEAD, EventSet::OUT)).host("watch for events")?;
            }
            (Command::Adopt(base), first) => self.machine.adopt(base, first.into_iter().chain(files))?,
            (Command::Share(pages), _) => {
                self.machine.share(pages, &self.vcpus.pause())?;
                report::send(&Event::Shared);
            }
            (Command::Save, Some(stream)) => self.save(stream.into())?,
            (Command::Retry, _) => self.machine.retry(),
            (Command::Touched, _) => report::send(&Event::Touched(self.machine.touched()?.bounded())),
            (command, _) => return Err(Cause::Host.error(format!("the command {command:?} came out of turn"))),
        }
        self.machine.serve(Slot::Vsock)
    }

    /// After a failure the supervisor finds the stream cut short, or has closed it itself.
    fn copy_ahead(&mut self, ops: &mut EventOps) -> Result<()> {
        match self.copy_ahead.as_mut().map(|copy| self.machine.copy_ahead(copy)) {
            Some(Ok(false)) => Ok(()),
            _ => self.end_copy_ahead(ops),
        }
    }

    fn end_copy_ahead(&mut self, ops: &mut EventOps) -> Result<()> {
        let Some(copy) = self.copy_ahead.take() else { return Ok(()) };
        ops.remove(Events::empty(copy.stream())).host("watch for events")
    }

    /// The guest is paused from the first line to the last, and the devices get no turn.
    fn save(&mut self, stream: File) -> Result<()> {
        let paused = self.vcpus.pause();
        // The state comes first: KVM may write to guest memory while it hands that over.
        let state = self.machine.save_state(&paused)?;
        let changed = self.machine.changed_pages()?;
        // The supervisor closes the stream if it cannot store it, and then says to resume.
        if let Err(error) = self.machine.send_changes(&changed, stream, &paused) {
            log::warn!("a save was cut short: {error}");
        }
        report::send(&Event::Saved(state.to_bytes()));
        loop {
            match next_command(self.socket) {
                (Command::Rebase(base), files) => return self.machine.rebase(base, files, &changed, &paused),
                (Command::Connect { port, is_watched }, mut files) => {
                    connect(&mut self.machine, port, is_watched, files.pop())
                }
                (Command::Retry, _) => self.machine.retry(),
                _ => return Ok(()),
            }
        }
    }
}

/// A failure closes the socket, which is how its other end learns of it.
fn connect(machine: &mut Machine, port: u32, is_watched: bool, socket: Option<OwnedFd>) {
    let socket = socket.ok_or(std::io::Error::from_raw_os_error(libc::EMFILE));
    let connect = if is_watched { Vsock::connect_and_watch } else { Vsock::connect };
    if let Err(error) = socket.and_then(|socket| connect(&mut machine.vsock, port, socket)) {
        log::warn!("cannot connect to the guest: {error}");
        report::send(&Event::ConnectFailed { errno: error.raw_os_error() });
        if is_watched {
            report::send(&Event::Closed);
        }
    }
}
