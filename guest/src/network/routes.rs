//! The guest's own address, and the route that keeps packets for the outside in the guest.

use std::net::Ipv4Addr;

use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};

const LOOPBACK_INDEX: u32 = 1;
const HEADER_LEN: usize = 16;
const IPV4: u8 = 2;

pub fn add_address(address: Ipv4Addr) -> io::Result<()> {
    let (prefix_len, flags) = (32, 0);
    let head = [[IPV4, prefix_len, flags, libc::RT_SCOPE_UNIVERSE], LOOPBACK_INDEX.to_ne_bytes()];
    create(libc::RTM_NEWADDR, head.as_flattened(), &[(libc::IFA_LOCAL, address.octets())])
}

/// Delivers locally whatever has no other route. The kernel asks the table `default` last, and does not take its
/// addresses for the guest's own. So a container's published port does not catch connections to the outside.
pub fn route_the_rest_here(source: Ipv4Addr) -> io::Result<()> {
    let kind = [libc::RT_TABLE_DEFAULT, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let attributes = [(libc::RTA_OIF, LOOPBACK_INDEX.to_ne_bytes()), (libc::RTA_PREFSRC, source.octets())];
    create(libc::RTM_NEWROUTE, [[IPV4, 0, 0, 0], kind, [0; 4]].as_flattened(), &attributes)
}

/// Whether `address` has a route other than the one for the rest.
pub fn is_inside(address: Ipv4Addr) -> bool {
    const REQUEST: u16 = 1;
    const FIB_MATCH: u32 = 0x2000;
    let head = [[IPV4, 32, 0, 0], [0; 4], FIB_MATCH.to_ne_bytes()];
    let answer = exchange(libc::RTM_GETROUTE, REQUEST, head.as_flattened(), &[(libc::RTA_DST, address.octets())]);
    answer.is_ok_and(|(kind, [_, prefix_len, ..])| kind == libc::RTM_NEWROUTE && prefix_len > 0)
}

fn create(kind: u16, head: &[u8], attributes: &[(u16, [u8; 4])]) -> io::Result<()> {
    const REQUEST_ACK_CREATE: u16 = 0x405;
    match i32::from_ne_bytes(exchange(kind, REQUEST_ACK_CREATE, head, attributes)?.1) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}

/// Sends one rtnetlink message. Returns the answer's type, and the first word of its body.
fn exchange(kind: u16, flags: u16, head: &[u8], attributes: &[(u16, [u8; 4])]) -> io::Result<(u16, [u8; 4])> {
    let len = u32::try_from(HEADER_LEN + head.len() + 8 * attributes.len()).map_err(|_| Errno::INVAL)?;
    let mut message = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], head].concat();
    for (name, value) in attributes {
        message.extend([&8u16.to_ne_bytes()[..], &name.to_ne_bytes(), value].concat());
    }
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    let mut answer = [0; HEADER_LEN + 4];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [_, _, _, _, low, high, .., a, b, c, d] = answer;
    Ok((u16::from_ne_bytes([low, high]), [a, b, c, d]))
}
