//! Where in the guest a published port's server may be.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The addresses to try, in order. Loopback comes first: it serves most, and NAT rules may lead on from there.
pub fn candidates(port: u16) -> impl Iterator<Item = SocketAddr> {
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    let listed = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open).flat_map(|table| {
        // The kernel lists the listeners before all other sockets.
        BufReader::new(table).lines().skip(1).map_while(|line| listener(&line.ok()?)).collect::<Vec<_>>()
    });
    let others =
        listed.filter(move |it| it.port() == port && !it.ip().is_unspecified() && !loopback.contains(&it.ip()));
    loopback.into_iter().map(move |address| (address, port).into()).chain(others)
}

fn listener(line: &str) -> Option<SocketAddr> {
    const LISTENING: &str = "0A";
    let mut fields = line.split_ascii_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    // Each word of an address is printed as a number in the machine's own byte order.
    let word = |hex| Some(u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()?.to_ne_bytes());
    let bytes = address.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address = <[u8; 16]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 4]>::try_from(&*bytes).map(IpAddr::from));
    (fields.nth(1)? == LISTENING).then_some((address.ok()?, u16::from_str_radix(port, 16).ok()?).into())
}
