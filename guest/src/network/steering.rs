//! A socket lookup program, which hands one listener every TCP connection to an address outside the guest.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{self, Errno};

use crate::error::check;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAX_EXEMPT: u64 = 512;

/// Connections are steered for as long as it lives.
pub struct Steering {
    /// The guest's own addresses beyond 127.0.0.0/8. The program cannot ask the routing table.
    exempt: OwnedFd,
    _listeners: OwnedFd,
    _link: OwnedFd,
}

impl Steering {
    pub fn to(listener: BorrowedFd) -> io::Result<Self> {
        const MAP_TYPE_HASH: u64 = 1;
        const MAP_TYPE_SOCKMAP: u64 = 15;
        const PROG_TYPE_SK_LOOKUP: u64 = 30;
        const ATTACH_SK_LOOKUP: u64 = 36;
        let pair = |first: u64, second: u64| first | second << 32;
        let create = |command, attributes: &[u64]| {
            // SAFETY: these commands return a new descriptor, which nothing else owns.
            bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
        };

        let (key_size, value_size) = (4, 8);
        let exempt = create(MAP_CREATE, &[pair(MAP_TYPE_HASH, key_size), pair(value_size, MAX_EXEMPT)])?;
        let listeners = create(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, key_size), pair(value_size, 1)])?;
        let (zeros, value) = ([0], [number(&listener)]);
        bpf(MAP_UPDATE_ELEM, &[number(&listeners), pointer(&zeros), pointer(&value)])?;

        let (code, no_licence) = (program(exempt.as_raw_fd(), listeners.as_raw_fd()), pointer(&zeros));
        let mut load = [0; 9];
        load[..3].copy_from_slice(&[pair(PROG_TYPE_SK_LOOKUP, code.len() as u64), pointer(&code), no_licence]);
        load[8] = pair(0, ATTACH_SK_LOOKUP);
        let program = create(PROG_LOAD, &load)?;
        let namespace = rustix::fs::open(c"/proc/self/ns/net", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        let link = create(LINK_CREATE, &[pair(number(&program), number(&namespace)), ATTACH_SK_LOOKUP])?;
        Ok(Self { exempt, _listeners: listeners, _link: link })
    }

    /// Leaves connections to `address` to the guest's own servers. Fails with `EXIST` if that is so already.
    pub fn exempt(&self, address: Ipv4Addr) -> io::Result<()> {
        const ONLY_IF_NEW: u64 = 1;
        let key = key(address);
        bpf(MAP_UPDATE_ELEM, &[number(&self.exempt), pointer(&key), pointer(&key), ONLY_IF_NEW]).map(drop)
    }

    /// Returns whether `address` was exempt.
    pub fn end_exemption(&self, address: Ipv4Addr) -> bool {
        bpf(MAP_DELETE_ELEM, &[number(&self.exempt), pointer(&key(address))]).is_ok()
    }
}

fn key(address: Ipv4Addr) -> [u64; 1] {
    [u32::from_ne_bytes(address.octets()).into()]
}

fn number(fd: &dyn AsRawFd) -> u64 {
    fd.as_raw_fd().cast_unsigned().into()
}

fn pointer(words: &[u64]) -> u64 {
    words.as_ptr().expose_provenance() as u64
}

/// `attributes` are the first words of a `union bpf_attr`.
fn bpf(command: u32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: the commands that this file uses only read, from `attributes` and from what those point to.
    let returned =
        check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) })?;
    returned.try_into().map_err(|_| Errno::RANGE)
}

/// Assigns the socket in `listeners` to each lookup for TCP over IPv4, outside 127.0.0.0/8 and `exempt`.
fn program(exempt: i32, listeners: i32) -> [u64; 31] {
    const LOAD_WORD: u8 = 0x61;
    const LOAD_MAP: u8 = 0x18;
    const STORE_WORD: u8 = 0x62;
    const STORE_REGISTER: u8 = 0x63;
    const SET: u8 = 0xb7;
    const COPY: u8 = 0xbf;
    const ADD: u8 = 0x07;
    const AND: u8 = 0x57;
    const SKIP_IF_EQUAL: u8 = 0x15;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // Offsets in `struct bpf_sk_lookup`, and the numbers of helper functions.
    let (family, protocol, local_ip4) = (8, 12, 40);
    let (map_lookup_elem, sk_release, sk_assign) = (1, 86, 124);
    let op = |code: u8, to: u8, from: u8, offset: i16, value: i32| {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), value.to_le_bytes());
        u64::from_le_bytes([code, from << 4 | to, a, b, c, d, e, f])
    };
    // Every skip lands on the last two instructions.
    [
        op(COPY, 6, 1, 0, 0),
        op(LOAD_WORD, 2, 6, family, 0),
        op(SKIP_UNLESS_EQUAL, 2, 0, 26, libc::AF_INET),
        op(LOAD_WORD, 2, 6, protocol, 0),
        op(SKIP_UNLESS_EQUAL, 2, 0, 24, libc::IPPROTO_TCP),
        op(LOAD_WORD, 2, 6, local_ip4, 0),
        op(STORE_REGISTER, 10, 2, -4, 0),
        op(AND, 2, 0, 0, 0xff),
        op(SKIP_IF_EQUAL, 2, 0, 20, 127),
        op(COPY, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(LOAD_MAP, 1, 1, 0, exempt),
        0,
        op(CALL, 0, 0, 0, map_lookup_elem),
        op(SKIP_UNLESS_EQUAL, 0, 0, 14, 0),
        op(STORE_WORD, 10, 0, -4, 0),
        op(COPY, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(LOAD_MAP, 1, 1, 0, listeners),
        0,
        op(CALL, 0, 0, 0, map_lookup_elem),
        op(SKIP_IF_EQUAL, 0, 0, 7, 0),
        op(COPY, 7, 0, 0, 0),
        op(COPY, 1, 6, 0, 0),
        op(COPY, 2, 7, 0, 0),
        op(SET, 3, 0, 0, 0),
        op(CALL, 0, 0, 0, sk_assign),
        op(COPY, 1, 7, 0, 0),
        op(CALL, 0, 0, 0, sk_release),
        op(SET, 0, 0, 0, 1), // SK_PASS
        op(EXIT, 0, 0, 0, 0),
    ]
}
