//! A sandbox's connections as the host counts them: how many bytes they carry, and since when there is none.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cinderbox_relay::Traffic;
use minicbor::{Decode, Encode};

use crate::base::lock;

/// Seen from the guest. A stopped sandbox stores this.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Totals {
    #[n(0)]
    pub connections: u64,
    #[n(1)]
    pub sent: u64,
    #[n(2)]
    pub received: u64,
}

pub struct Meter(Mutex<State>);

#[derive(Default)]
struct State {
    /// With the bytes of those that have closed.
    totals: Totals,
    open: BTreeMap<u64, Counters>,
    last_key: u64,
    last_closed: Option<Instant>,
    is_holding: bool,
}

#[derive(Default)]
struct Counters {
    traffic: Arc<Traffic>,
    /// The relay tells its count only at the end, but the kernel has one for the server's socket.
    server: Option<Arc<OwnedFd>>,
}

/// One connection, from before it is dialled or accepted until this is dropped.
pub struct Open {
    meter: Arc<Meter>,
    key: u64,
    pub traffic: Arc<Traffic>,
}

impl Meter {
    pub fn new(totals: Totals) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { totals, ..State::default() })))
    }

    pub fn open(self: &Arc<Self>) -> Open {
        self.add(&mut lock(&self.0))
    }

    /// For a client that waits at a published port. It has to go on waiting while the meter [holds](Self::hold).
    pub fn admit(self: &Arc<Self>) -> Option<Open> {
        let mut state = lock(&self.0);
        (!state.is_holding).then(|| self.add(&mut state))
    }

    /// Admits no client from now on, or does so again.
    pub fn hold(&self, is_holding: bool) {
        lock(&self.0).is_holding = is_holding;
    }

    pub fn quiet_for(&self) -> Duration {
        let state = lock(&self.0);
        if state.open.is_empty() {
            state.last_closed.map_or(Duration::MAX, |time| time.elapsed())
        } else {
            Duration::ZERO
        }
    }

    /// The number of the next connection in the audit log.
    pub fn number(&self) -> u64 {
        let totals = &mut lock(&self.0).totals;
        totals.connections += 1;
        totals.connections
    }

    pub fn totals(&self) -> Totals {
        let state = lock(&self.0);
        state.open.values().fold(state.totals, |totals, counters| counters.add_to(totals))
    }

    fn add(self: &Arc<Self>, state: &mut State) -> Open {
        state.last_key += 1;
        let traffic = Arc::clone(&state.open.entry(state.last_key).or_default().traffic);
        Open { meter: Arc::clone(self), key: state.last_key, traffic }
    }
}

impl Open {
    pub fn count_at(&self, server: Arc<OwnedFd>) {
        lock(&self.meter.0).open.entry(self.key).or_default().server = Some(server);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut state = lock(&self.meter.0);
        if let Some(counters) = state.open.remove(&self.key) {
            (state.totals, state.last_closed) = (counters.add_to(state.totals), Some(Instant::now()));
        }
    }
}

impl Counters {
    /// The larger count wins, so that the totals never go back.
    fn add_to(&self, totals: Totals) -> Totals {
        let (sent, received) = self.server.as_deref().map(tcp_bytes).unwrap_or_default();
        Totals {
            sent: totals.sent.saturating_add(sent.max(self.traffic.sent())),
            received: totals.received.saturating_add(received.max(self.traffic.received())),
            ..totals
        }
    }
}

/// What a socket that has dialled has sent and received, to within a byte too few, or zeros if it is not TCP's.
fn tcp_bytes(socket: &OwnedFd) -> (u64, u64) {
    // `struct tcp_info`, as far as `tcpi_bytes_acked` and `tcpi_bytes_received`.
    let (mut info, mut len) = ([0u64; 17], 17 * 8);
    // SAFETY: the call writes at most `len` bytes to `info`, and then `len`.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
    };
    // They count our SYN, and the FINs once there are any.
    (info[15].saturating_sub(2), info[16].saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_connection_counts_already_and_a_held_meter_admits_nobody() {
        let (meter, listener) =
            (Meter::new(Totals { sent: 100, ..Totals::default() }), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, open) = (listener.accept().unwrap().0, meter.open());
        open.count_at(Arc::new(client.try_clone().unwrap().into()));
        client.write_all(b"abc").unwrap();
        server.read_exact(&mut [0; 3]).unwrap();
        server.write_all(b"defgh").unwrap();
        client.read_exact(&mut [0; 5]).unwrap();
        let seen = || (meter.totals().sent, meter.totals().received, meter.quiet_for().is_zero());
        assert_eq!(seen(), (102, 4, true));
        open.traffic.add(3, 5);
        drop(open);
        std::thread::sleep(Duration::from_millis(1));
        assert_eq!(seen(), (103, 5, false));
        meter.hold(true);
        assert!(meter.admit().is_none());
    }
}
