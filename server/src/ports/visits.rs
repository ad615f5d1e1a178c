//! The caps on requests to guests' ports, which leave half of the server's connections to its API.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hyper::StatusCode;
use tokio::time::Instant;

use crate::http::{Failure, Result};
use crate::lock;

pub struct Capacity {
    in_all: usize,
    for_each: usize,
    /// By sandbox.
    open: Mutex<HashMap<String, usize>>,
}

/// The visits of one connection.
#[derive(Default)]
pub struct Visitor(Mutex<Presence>);

#[derive(Default)]
struct Presence {
    open: usize,
    last_end: Option<Instant>,
}

/// One request until its reply has ended, or one WebSocket.
pub struct Visit {
    capacity: Arc<Capacity>,
    visitor: Arc<Visitor>,
    id: String,
}

impl Capacity {
    pub fn new(max_connections: usize) -> Arc<Self> {
        let (in_all, for_each) = (max_connections.div_ceil(2), max_connections.div_ceil(4));
        Arc::new(Self { in_all, for_each, open: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, id: &str, visitor: &Arc<Visitor>) -> Result<Visit> {
        let full = |whose, limit| {
            let message = format!(
                "{whose} ports have {limit} requests and WebSockets open already\n  \
                 try again later, or have the operator raise --max-connections"
            );
            Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message))
        };
        let mut open = lock(&self.open);
        if open.get(id).is_some_and(|count| *count >= self.for_each) {
            return full("the sandbox's", self.for_each);
        }
        if open.values().sum::<usize>() >= self.in_all {
            return full("this server's", self.in_all);
        }
        *open.entry(id.into()).or_default() += 1;
        lock(&visitor.0).open += 1;
        Ok(Visit { capacity: Arc::clone(self), visitor: Arc::clone(visitor), id: id.into() })
    }
}

impl Visitor {
    /// When it last had a visit open, if ever.
    pub fn last_seen(&self) -> Option<Instant> {
        let presence = lock(&self.0);
        if presence.open > 0 { Some(Instant::now()) } else { presence.last_end }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut open = lock(&self.capacity.open);
        match open.get_mut(&self.id) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.remove(&self.id)),
        }
        let mut presence = lock(&self.visitor.0);
        presence.open -= 1;
        presence.last_end = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sandbox_gets_a_quarter_of_the_connections_and_all_get_half() {
        let (capacity, visitor) = (Capacity::new(8), Arc::default());
        let mut visits = Vec::from(["a", "a", "a", "b", "c", "d"].map(|id| capacity.admit(id, &visitor)));
        assert_eq!(visits.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false, true, true, false]);
        drop(visits.remove(0));
        assert!(capacity.admit("a", &visitor).is_ok());
        drop(visits);
        assert!(lock(&capacity.open).is_empty());
    }
}
