//! Caps. Room is taken before the work that needs it begins, and given back when its lease is dropped.

use std::sync::{Arc, Mutex};

use crate::lock;

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub guests: usize,
    pub memory: u64,
}

pub struct Capacity {
    pub caps: Load,
    used: Arc<Mutex<Load>>,
}

/// Room for one guest.
pub struct Lease {
    used: Arc<Mutex<Load>>,
    memory: u64,
}

impl Capacity {
    pub fn new(caps: Load) -> Self {
        Self { caps, used: Arc::default() }
    }

    pub fn used(&self) -> Load {
        *lock(&self.used)
    }

    /// Room for `count` guests of `memory` each, or for none.
    pub fn reserve(&self, count: usize, memory: u64) -> Option<Vec<Lease>> {
        let mut used = lock(&self.used);
        let (guests, total) = (used.guests + count, used.memory.saturating_add(memory.saturating_mul(count as u64)));
        (guests <= self.caps.guests && total <= self.caps.memory)
            .then(|| (0..count).map(|_| self.grant(&mut used, memory)).collect())
    }

    /// For a guest that exists already, and so may exceed the caps.
    pub fn occupy(&self, memory: u64) -> Lease {
        self.grant(&mut lock(&self.used), memory)
    }

    fn grant(&self, used: &mut Load, memory: u64) -> Lease {
        (used.guests, used.memory) = (used.guests + 1, used.memory + memory);
        Lease { used: Arc::clone(&self.used), memory }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut used = lock(&self.used);
        (used.guests, used.memory) = (used.guests - 1, used.memory - self.memory);
    }
}
