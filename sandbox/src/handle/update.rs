//! Changing what a named sandbox is granted.

use super::Sandbox;
use crate::audit::Event;
use crate::base::Result;
use crate::supervisor::wire::{Request, Stopped};
use crate::types::{Rule, Update};

impl Sandbox {
    /// Changes its rules, its published ports and its time to live, all of them or none, and notes that in its audit log.
    /// Connections that are no longer granted end. It may be running or stopped.
    pub fn update(&self, update: &Update) -> Result<()> {
        let updated = self.ask_or_edit(&Request::Update(update.clone()), |stopped| {
            (stopped.allow, stopped.ports) = (update.rules_after(&stopped.allow)?, update.ports_after(&stopped.ports)?);
            stopped.expiry = update.ttl.map_or(stopped.expiry.clone(), |ttl| stopped.expiry.moved(ttl));
            self.log_while_stopped(stopped, &Event::update(&stopped.allow, &stopped.ports, update.ttl))
        });
        updated.map_err(|error| error.prefixed(format_args!("cannot update {}", self.name())))
    }

    /// Replaces the hosts that it may connect to, and ends the connections that are no longer allowed. The secrets'
    /// hosts stay allowed. Later forks inherit the new rules, and earlier ones keep theirs.
    pub fn set_allowed(&self, rules: &[Rule]) -> Result<()> {
        self.ask_or_edit(&Request::Allow(rules.into()), |stopped| {
            stopped.allow = rules.into();
            self.log_while_stopped(stopped, &Event::rules(rules))
        })
    }

    pub(super) fn log_while_stopped(&self, stopped: &Stopped, event: &Event) -> Result<()> {
        self.record.open_log(self.name(), stopped.audit_id.clone())?.map_or(Ok(()), |log| log.write(event))
    }
}
