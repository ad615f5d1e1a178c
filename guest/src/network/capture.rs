//! Makes every TCP connection to the outside arrive at one listener, with no network device.
//!
//! A route declares all of IPv4 local. A socket lookup program then picks the listener for whatever is not loopback.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};

use crate::error::{Context, Result, check};

const LOOPBACK_INDEX: u32 = 1;

/// Connections are captured for as long as the result is open. `own` becomes an address of the loopback interface.
pub fn capture(listener: BorrowedFd, own: Ipv4Addr) -> Result<[OwnedFd; 2]> {
    let held = steer_to(listener).or_cannot("attach a socket lookup program")?;
    // Given AI_ADDRCONFIG, glibc looks up no IPv4 address on a machine that has only 127.0.0.1.
    add_address(own).or_cannot("add a loopback address")?;
    route_everything_here().or_cannot("add a route")?;
    Ok(held)
}

fn add_address(address: Ipv4Addr) -> io::Result<()> {
    let (family, prefix_len, flags) = (2, 8, 0);
    let head = [[family, prefix_len, flags, libc::RT_SCOPE_HOST], LOOPBACK_INDEX.to_ne_bytes()];
    create(libc::RTM_NEWADDR, head.as_flattened(), &[(libc::IFA_LOCAL, address.octets())])
}

fn route_everything_here() -> io::Result<()> {
    let family_and_lengths = [2, 0, 0, 0];
    let kind = [libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let attributes = [(libc::RTA_OIF, LOOPBACK_INDEX.to_ne_bytes()), (libc::RTA_PREFSRC, Ipv4Addr::LOCALHOST.octets())];
    create(libc::RTM_NEWROUTE, [family_and_lengths, kind, [0; 4]].as_flattened(), &attributes)
}

/// Sends one rtnetlink message, and returns the kernel's verdict.
fn create(message_type: u16, head: &[u8], attributes: &[(u16, [u8; 4])]) -> io::Result<()> {
    const REQUEST_ACK_CREATE: u16 = 0x405;
    const HEADER_LEN: usize = 16;
    let len = u32::try_from(HEADER_LEN + head.len() + 8 * attributes.len()).map_err(|_| Errno::INVAL)?;
    let mut message =
        [&len.to_ne_bytes()[..], &message_type.to_ne_bytes(), &REQUEST_ACK_CREATE.to_ne_bytes(), &[0; 8], head]
            .concat();
    for (name, value) in attributes {
        message.extend([&8u16.to_ne_bytes()[..], &name.to_ne_bytes(), value].concat());
    }
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    let mut answer = [0; HEADER_LEN + 4];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}

fn steer_to(listener: BorrowedFd) -> io::Result<[OwnedFd; 2]> {
    const MAP_CREATE: u32 = 0;
    const MAP_UPDATE_ELEM: u32 = 2;
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    const MAP_TYPE_SOCKMAP: u64 = 15;
    const PROG_TYPE_SK_LOOKUP: u64 = 30;
    const ATTACH_SK_LOOKUP: u64 = 36;
    let pair = |first: u64, second: u64| first | second << 32;
    let number = |fd: &dyn AsRawFd| u64::from(fd.as_raw_fd().cast_unsigned());
    let address = |words: &[u64]| words.as_ptr().expose_provenance() as u64;
    let create = |command, attributes: &[u64]| {
        // SAFETY: these commands return a new descriptor, which nothing else owns.
        bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    };

    let (key_size, value_size, entries) = (4, 8, 1);
    let map = create(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, key_size), pair(value_size, entries)])?;
    let (zeros, value) = ([0], [number(&listener)]);
    bpf(MAP_UPDATE_ELEM, &[number(&map), address(&zeros), address(&value)])?;

    let (code, no_licence) = (program(map.as_raw_fd()), address(&zeros));
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[pair(PROG_TYPE_SK_LOOKUP, code.len() as u64), address(&code), no_licence]);
    load[8] = pair(0, ATTACH_SK_LOOKUP);
    let program = create(PROG_LOAD, &load)?;
    let namespace = rustix::fs::open(c"/proc/self/ns/net", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let link = create(LINK_CREATE, &[pair(number(&program), number(&namespace)), ATTACH_SK_LOOKUP])?;
    Ok([map, link])
}

/// `attributes` are the first words of a `union bpf_attr`.
fn bpf(command: u32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: the commands that this file uses only read, from `attributes` and from what those point to.
    let returned =
        check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) })?;
    returned.try_into().map_err(|_| Errno::RANGE)
}

/// Assigns the socket in `map` to each lookup for TCP over IPv4 outside 127.0.0.0/8.
fn program(map: i32) -> [u64; 24] {
    const LOAD_WORD: u8 = 0x61;
    const LOAD_MAP: u8 = 0x18;
    const STORE_WORD: u8 = 0x62;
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
        op(SKIP_UNLESS_EQUAL, 2, 0, 19, libc::AF_INET),
        op(LOAD_WORD, 2, 6, protocol, 0),
        op(SKIP_UNLESS_EQUAL, 2, 0, 17, libc::IPPROTO_TCP),
        op(LOAD_WORD, 2, 6, local_ip4, 0),
        op(AND, 2, 0, 0, 0xff),
        op(SKIP_IF_EQUAL, 2, 0, 14, 127),
        op(STORE_WORD, 10, 0, -4, 0),
        op(COPY, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(LOAD_MAP, 1, 1, 0, map),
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
