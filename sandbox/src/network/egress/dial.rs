//! Connects to addresses that were checked, and finds the roots for checking TLS servers.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use cinderbox_relay::wire::Roots;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::base::describe;
use crate::types::policy::ProxySettings;

/// How long one address has to itself before the next is tried as well (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_PER_FAMILY: usize = 3;

pub async fn connect(addresses: &[IpAddr], port: u16) -> Result<TcpStream, String> {
    let mut waiting = alternating(addresses).into_iter();
    let (mut attempts, mut failure) = (JoinSet::new(), io::Error::other("it has no address"));
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect((address, port)));
        }
        let finished = tokio::select! {
            finished = attempts.join_next() => finished,
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => continue,
        };
        match finished.map(|joined| joined.unwrap_or_else(|error| Err(error.into()))) {
            Some(Ok(stream)) => {
                let _ = stream.set_nodelay(true);
                let _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
                return Ok(stream);
            }
            // A refusal says more than that the host has no IPv6.
            Some(Err(_)) if failure.kind() == io::ErrorKind::ConnectionRefused => {}
            Some(Err(error)) => failure = error,
            None => return Err(describe(&failure)),
        }
    }
}

/// The resolver's order, with the two families taking turns.
fn alternating(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let (first, second): (Vec<_>, Vec<_>) = addresses.iter().partition(|each| each.is_ipv4() == addresses[0].is_ipv4());
    (0..MAX_PER_FAMILY).flat_map(|index| [first.get(index), second.get(index)]).flatten().copied().collect()
}

/// The certificates of `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's roots.
pub fn load_roots(proxy_settings: &ProxySettings) -> Roots {
    let (file, folders) = (proxy_settings.certificate_file.as_deref(), &proxy_settings.certificate_folders);
    let found =
        if file.is_none() && folders.is_empty() { load_native_certs() } else { load_certs_from_paths(file, None) };
    let more = folders.iter().flat_map(|folder| load_certs_from_paths(None, Some(folder)).certs);
    found.certs.into_iter().chain(more).map(|root| root.to_vec().into()).collect()
}
