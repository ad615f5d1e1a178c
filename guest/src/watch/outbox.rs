//! What waits to go to the host. When that reads too slowly, processes are dropped and counted.

use cinderbox_protocol::{Limit, Observation, Reply, Spawned};

use crate::connection::Connection;

pub struct Outbox {
    pub connection: Connection,
    /// Whether the request has been answered. No observation may come before that.
    is_open: bool,
    /// Counts that have not been queued yet.
    dropped: u64,
    hits: [(Limit, u64); 3],
}

impl Outbox {
    pub fn new(connection: Connection) -> Self {
        let hits = [Limit::Memory, Limit::Pids, Limit::Disk].map(|limit| (limit, 0));
        Self { connection, is_open: false, dropped: 0, hits }
    }

    pub fn open(&mut self) {
        self.answer(&Reply::Done);
        self.is_open = true;
    }

    /// Sends `reply` after all that is owed, however much is waiting.
    pub fn answer(&mut self, reply: &Reply) {
        self.queue_counts();
        self.connection.queue_reply(reply);
        self.connection.flush();
    }

    /// Sends at once, because the process may be about to end the guest.
    pub fn report(&mut self, process: Spawned) {
        if self.is_open && self.connection.make_room() {
            self.connection.queue_reply(&Reply::Observed(Observation::Spawned(process)));
            self.flush();
        } else {
            self.dropped += 1;
        }
    }

    pub fn count_dropped(&mut self, count: u64) {
        self.dropped += count;
        self.flush();
    }

    pub fn count_hits(&mut self, limit: Limit, count: u64) {
        self.hits.iter_mut().filter(|hits| hits.0 == limit).for_each(|hits| hits.1 += count);
        self.flush();
    }

    pub fn flush(&mut self) {
        if self.connection.make_room() {
            self.queue_counts();
            self.connection.flush();
        }
    }

    fn queue_counts(&mut self) {
        if !self.is_open {
            return;
        }
        for (limit, count) in self.hits.iter_mut().filter(|hits| hits.1 > 0) {
            let observation = Observation::Limit { limit: *limit, count: std::mem::take(count) };
            self.connection.queue_reply(&Reply::Observed(observation));
        }
        if let count @ 1.. = std::mem::take(&mut self.dropped) {
            self.connection.queue_reply(&Reply::Observed(Observation::Dropped { count }));
        }
    }
}

#[cfg(test)]
mod tests {
    use cinderbox_protocol::frame;

    use super::*;

    #[test]
    fn a_host_that_does_not_read_costs_processes_but_no_count() {
        const SENT: u64 = 2000;
        let (connection, mut host) = crate::connection::tests::pair();
        let mut outbox = Outbox::new(connection);
        outbox.open();
        let process = Spawned { command_line: Some(vec![b'x'; 4000].into()), ..Spawned::default() };
        (0..SENT).for_each(|_| outbox.report(process.clone()));
        outbox.count_hits(Limit::Pids, 3);
        outbox.answer(&Reply::Done);
        let sender = std::thread::spawn(move || while !outbox.connection.flush() {});

        let (mut received, mut dropped, mut hits, mut payload) = (0, 0, 0, Vec::new());
        while frame::read(&mut host, frame::MAX_PAYLOAD, &mut payload).is_ok() {
            match frame::decode(&payload).unwrap() {
                Reply::Observed(Observation::Spawned(_)) => received += 1,
                Reply::Observed(Observation::Dropped { count }) => dropped += count,
                Reply::Observed(Observation::Limit { count, .. }) => hits += count,
                other => assert_eq!(other, Reply::Done),
            }
        }
        sender.join().unwrap();
        assert!(dropped > 0);
        assert_eq!((received + dropped, hits), (SENT, 3));
    }
}
