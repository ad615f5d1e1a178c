//! One connection's channel to the supervisor.

use std::io;

use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, Notify, watch};

use crate::wire::{self, Ending, Order, Question, Report};

pub struct Link {
    /// With the number of questions so far.
    reports: Mutex<(OwnedWriteHalf, u64)>,
    /// The number of answers so far, and the last one.
    answers: watch::Sender<(u64, bool)>,
    pub draining: Notify,
}

impl Link {
    pub fn new(reports: OwnedWriteHalf) -> Self {
        Self { reports: Mutex::new((reports, 0)), answers: watch::Sender::default(), draining: Notify::new() }
    }

    /// Returns when the connection is to be cut.
    pub async fn follow(&self, mut orders: OwnedReadHalf) {
        while let Ok(order) = wire::receive(&mut orders, wire::MAX_REPORT).await {
            match order {
                Order::Answer(answer) => self.answers.send_modify(|last| *last = (last.0 + 1, answer)),
                Order::Drain => self.draining.notify_one(),
            }
        }
    }

    pub async fn ask(&self, question: Question) -> bool {
        let (reports, asked) = &mut *self.reports.lock().await;
        if wire::send(reports, &Report::Asked(question)).await.is_err() {
            return false;
        }
        *asked += 1;
        self.answers.subscribe().wait_for(|(count, _)| count == asked).await.is_ok_and(|last| last.1)
    }

    pub async fn end(&self, ending: Ending) -> io::Result<()> {
        wire::send(&mut self.reports.lock().await.0, &Report::Ended(ending)).await
    }
}
