//! The operator's cap on a sandbox's age. Pauses count, and a fork is as old as its parent.

use std::time::Duration;

use super::USUAL_TIMEOUT;
use super::error::{FleetError, Result};
use super::records::Record;
use crate::log;

pub struct MaxLifetime(pub Option<Duration>);

impl MaxLifetime {
    /// When the sandbox is removed at the latest. It is not stored, so that a later server's cap applies.
    pub fn end(&self, record: &Record) -> Option<i64> {
        self.0.map(|most| record.created_at().saturating_add(most.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    /// The time `seconds` from now, or the end if that comes first.
    pub fn end_of_timeout(&self, record: &Record, seconds: u32) -> i64 {
        let wanted = log::now().saturating_add(i64::from(seconds) * 1000);
        self.end(record).map_or(wanted, |end| end.min(wanted))
    }

    /// As much of `time` as the sandbox has left.
    pub fn limit(&self, record: &Record, time: Duration) -> Duration {
        self.end(record).map_or(time, |end| time.min(time_until(end)))
    }

    /// For a new sandbox. The SDKs send their usual timeout unasked, so that one is never refused.
    pub fn check(&self, timeout: u32) -> Result<()> {
        match self.0 {
            Some(most) if timeout > USUAL_TIMEOUT && Duration::from_secs(timeout.into()) > most => {
                Err(FleetError::Invalid(format!(
                    "the timeout cannot be greater than {} s, unless the server's operator raises --max-lifetime",
                    most.as_secs_f64()
                )))
            }
            _ => Ok(()),
        }
    }
}

pub fn time_until(time: i64) -> Duration {
    Duration::from_millis(time.saturating_sub(log::now()).try_into().unwrap_or(0))
}
