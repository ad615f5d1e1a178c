//! How much the guest can still take on one connection. All counters wrap at 2^32.

use std::collections::VecDeque;

/// Linux resets a connection whose queued packets have more overhead than its buffer has bytes. A packet's
/// overhead there is under 600 bytes.
const PACKET_OVERHEAD: u32 = 1024;
/// Bounds `unread`, whatever size the guest claims.
const MAX_BUFFER: u32 = 4 << 20;

#[derive(Default)]
pub struct Credit {
    buffer_size: u32,
    forwarded: u32,
    sent: u32,
    /// The value of `sent` after each packet that the guest has not read to its end.
    unread: VecDeque<u32>,
}

impl Credit {
    /// Takes in the figures that come with every packet from the guest.
    pub fn update(&mut self, buffer_size: u32, forwarded: u32) {
        (self.buffer_size, self.forwarded) = (buffer_size.min(MAX_BUFFER), forwarded);
        let in_flight = self.in_flight();
        while self.unread.front().is_some_and(|end| self.sent.wrapping_sub(*end) >= in_flight) {
            self.unread.pop_front();
        }
    }

    pub fn record_packet(&mut self, len: u32) {
        self.sent = self.sent.wrapping_add(len);
        self.unread.push_back(self.sent);
    }

    pub fn buffer_size(&self) -> u32 {
        self.buffer_size
    }

    pub fn bytes(&self) -> usize {
        self.buffer_size.saturating_sub(self.in_flight()) as usize
    }

    pub fn packets(&self) -> usize {
        ((self.buffer_size / PACKET_OVERHEAD).max(1) as usize).saturating_sub(self.unread.len())
    }

    fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.forwarded)
    }
}
