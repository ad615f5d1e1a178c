//! Which addresses are public.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

const fn v4(a: u8, b: u8, c: u8, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, c, 0)), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0)), prefix)
}

/// What IANA's special-purpose registries keep off the internet, multicast, and whatever wraps an IPv4 address.
const SPECIAL: [IpNet; 21] = [
    v4(0, 0, 0, 8),        // this network
    v4(10, 0, 0, 8),       // private
    v4(100, 64, 0, 10),    // carriers' NAT
    v4(127, 0, 0, 8),      // loopback
    v4(169, 254, 0, 16),   // link-local, with the clouds' metadata services
    v4(172, 16, 0, 12),    // private
    v4(192, 0, 0, 24),     // protocol assignments
    v4(192, 0, 2, 24),     // documentation
    v4(192, 88, 99, 24),   // 6to4 relays
    v4(192, 168, 0, 16),   // private
    v4(198, 18, 0, 15),    // benchmarks
    v4(198, 51, 100, 24),  // documentation
    v4(203, 0, 113, 24),   // documentation
    v4(224, 0, 0, 3),      // multicast, reserved, broadcast
    v6(0, 0, 3),           // loopback, IPv4-mapped, NAT64, discard
    v6(0x2001, 0, 23),     // protocol assignments, with Teredo
    v6(0x2001, 0xdb8, 32), // documentation
    v6(0x2002, 0, 16),     // 6to4
    v6(0x3fff, 0, 20),     // documentation
    v6(0x4000, 0, 2),      // unassigned, segment routing
    v6(0x8000, 0, 1),      // unique local, link-local, site-local, multicast
];

/// Azure's platform services have an address from the public range.
const AZURE_PLATFORM: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)), 32);

/// Whether all of `range` is special.
pub fn is_special(range: IpNet) -> bool {
    range == AZURE_PLATFORM || SPECIAL.iter().any(|block| block.contains(&range))
}

/// The addresses of this host's interfaces. What listens on them may count on a firewall that a local client is behind.
pub fn own() -> Vec<IpAddr> {
    if_addrs::get_if_addrs().unwrap_or_default().iter().map(if_addrs::Interface::ip).collect()
}
