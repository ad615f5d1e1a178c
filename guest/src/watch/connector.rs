//! The kernel's process connector, which announces each `fork` and `execve` over netlink.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::io::{self, Errno};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::CpuSet;

use crate::error::{Context, Error, Result, check};

/// From `linux/connector.h` and `linux/cn_proc.h`.
const PROCESS_CONNECTOR: u32 = 1;
const LISTEN: u32 = 1;
const IGNORE: u32 = 2;
const FORK: u32 = 1;
const EXEC: u32 = 2;

/// Offsets in a message: a `proc_event` follows an `nlmsghdr` and a `cn_msg`.
const WHAT: usize = 36;
const CPU: u32 = 40;
const DATA: usize = 52;

/// The parent of the kernel's own threads.
const KTHREADD: u32 = 2;

#[derive(Clone, Copy)]
pub enum Birth {
    Fork { pid: u32, parent: u32 },
    Exec { pid: u32 },
}

/// A subscription to what happens on one CPU.
pub struct Tap {
    pub cpu: usize,
    socket: OwnedFd,
    /// The kernel's count of overruns at the last drain. Drains take turns on its lock.
    overruns: Mutex<u32>,
}

impl Tap {
    pub fn one_per_cpu() -> Result<Vec<Self>> {
        // Without it, subscribing would succeed and nothing would ever arrive.
        if !std::fs::read_to_string("/proc/net/connector").is_ok_and(|users| users.contains("cn_proc")) {
            return Err(Error::other("its kernel has no process connector"));
        }
        let cpus = rustix::thread::sched_getaffinity(None).or_cannot("list the CPUs")?;
        let taps = (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).map(Self::open);
        taps.collect::<io::Result<_>>().or_cannot("subscribe to the process connector")
    }

    fn open(cpu: usize) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::CONNECTOR));
        let tap = Self { cpu, socket: socket?, overruns: Mutex::new(0) };
        tap.refuse_other_cpus()?;
        rustix::net::bind(&tap.socket, &SocketAddrNetlink::new(0, PROCESS_CONNECTOR))?;
        tap.tell(LISTEN)?;
        Ok(tap)
    }

    fn refuse_other_cpus(&self) -> io::Result<()> {
        const LOAD_BYTE: u16 = 0x30;
        const JUMP_IF_EQUAL: u16 = 0x15;
        const KEEP_BYTES: u16 = 0x06;
        let cpu = u8::try_from(self.cpu).map_err(|_| Errno::RANGE)?;
        let step = |code, k, jf| libc::sock_filter { code, jt: 0, jf, k };
        let mut steps = [
            step(LOAD_BYTE, CPU, 0),
            step(JUMP_IF_EQUAL, cpu.into(), 1),
            step(KEEP_BYTES, u32::MAX, 0),
            step(KEEP_BYTES, 0, 0),
        ];
        let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
        let (fd, pointer) = (self.socket.as_raw_fd(), (&raw const program).cast());
        // SAFETY: the call reads the 16 bytes of `program`, and the four steps that it points to.
        check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, pointer, 16) }).map(drop)
    }

    fn tell(&self, operation: u32) -> io::Result<()> {
        const NLMSG_DONE: u32 = 3;
        let nlmsghdr = [44, NLMSG_DONE, 0, 0].as_slice();
        let cn_msg = [PROCESS_CONNECTOR, PROCESS_CONNECTOR, 0, 0, 8].as_slice();
        let words = [nlmsghdr, cn_msg, &[operation, FORK | EXEC]].concat();
        io::write(&self.socket, &words.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>()).map(drop)
    }

    /// Calls `found` for all that has happened, and returns how many events the kernel had no room for.
    pub fn drain(&self, mut found: impl FnMut(Birth)) -> u64 {
        let mut overruns = super::lock(&self.overruns);
        let (before, mut overran, mut message) = (*overruns, false, [0; 128]);
        loop {
            match io::read(&self.socket, &mut message) {
                Ok(len) => parse(&message[..len]).into_iter().for_each(&mut found),
                Err(Errno::NOBUFS) => overran = true,
                Err(_) => break,
            }
        }
        if overran {
            *overruns = self.count_overruns().unwrap_or(before.wrapping_add(1));
        }
        overruns.wrapping_sub(before).into()
    }

    fn count_overruns(&self) -> io::Result<u32> {
        const SO_MEMINFO: i32 = 55;
        const DROPS: usize = 8;
        let (mut figures, mut len) = ([0u32; DROPS + 1], 36);
        let (fd, pointer) = (self.socket.as_raw_fd(), figures.as_mut_ptr().cast());
        // SAFETY: the call writes at most `len` bytes, which is the size of `figures`.
        check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_MEMINFO, pointer, &raw mut len) })?;
        Ok(figures[DROPS])
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Tap {
    /// After a mere close, the kernel would go on composing a message for every process.
    fn drop(&mut self) {
        let _ = self.tell(IGNORE);
    }
}

/// Threads, the kernel's included, are no processes.
fn parse(message: &[u8]) -> Option<Birth> {
    let word = |offset: usize| Some(u32::from_le_bytes(*message.get(offset..)?.first_chunk()?));
    match word(WHAT)? {
        FORK => {
            let (parent, thread, pid) = (word(DATA + 4)?, word(DATA + 8)?, word(DATA + 12)?);
            (thread == pid && parent != KTHREADD).then_some(Birth::Fork { pid, parent })
        }
        EXEC => Some(Birth::Exec { pid: word(DATA + 4)? }),
        _ => None,
    }
}
