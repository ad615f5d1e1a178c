//! Stopping a sandbox: its guest is saved in its own folder, and ends.

use std::sync::Arc;

use cinderbox_protocol::Request;

use super::Supervisor;
use super::save::freeze;
use super::state::{Dormant, Phase};
use super::wire::{Status, Stopped};
use crate::audit::Reason;
use crate::base::{Error, Result, lock};
use crate::instance::Instance;
use crate::store::scratch;
use crate::types::Secret;

impl Supervisor {
    /// For good: the main thread exits once it is rung. If this fails, the sandbox goes on. The caller has the turn.
    pub(super) fn stop(&self) -> Result<()> {
        if self.is_transient {
            let message = format!("the sandbox {} ends with the program that created it", self.name);
            return Err(Error::invalid(message, "save a snapshot of it instead"));
        }
        match self.phase() {
            Phase::Running(instance) => {
                lock(&self.state).pause.is_on = true;
                instance.gateway.hold_clients(true);
                self.put_away(&instance, false)
            }
            Phase::Idle(dormant) => {
                let expiry = lock(&self.deadline).expiry();
                self.folder.mark_stopped(&Stopped { is_idle: false, expiry, ..dormant.stopped.clone() })?;
                lock(&self.state).phase = Phase::Stopped;
                Ok(())
            }
            Phase::Stopped => Ok(()),
        }
    }

    /// The caller has the turn, has begun a pause and holds the ports' clients back. This ends both.
    pub(super) fn put_away(&self, instance: &Instance, is_idle: bool) -> Result<()> {
        let saved = self.save_last(instance, is_idle);
        if saved.is_err() {
            instance.gateway.hold_clients(false);
        }
        self.end_pause(None);
        saved
    }

    fn save_last(&self, instance: &Instance, is_idle: bool) -> Result<()> {
        let (vm, folder) = (&instance.vm, &self.folder);
        vm.monitor.ending().map_or(Ok(()), Err)?;
        instance.confirms(Request::ReleaseMemory);
        let mut agent = freeze(instance)?;
        let caught_up = instance.audit.as_ref().is_some_and(|audit| audit.catch_up());
        let (grants, earlier) = (instance.gateway.grants(), lock(&self.state).used);
        let mut stopped = Stopped {
            is_idle,
            expiry: lock(&self.deadline).expiry(),
            used: earlier,
            allow: grants.allow.clone(),
            secrets: grants.secrets.iter().map(Secret::without_value).collect(),
            ports: grants.ports.clone(),
            audit_id: self.audit_id.clone(),
            time_limits: lock(&self.time_limits).left(),
        };
        let captured = vm.capture_last(&folder.0, |manifest| {
            let manifest = self.completed(manifest);
            folder.write_state(&manifest, true)?;
            stopped.used = self.used(instance, earlier);
            folder.mark_stopped(&stopped).inspect_err(|_| _ = folder.unmark_stopped())?;
            let _ = manifest.remove_unused_layers(&folder.0);
            Ok(())
        });
        if let Err(error) = captured {
            agent.is_answered(Request::Thaw);
            return Err(error);
        }
        let _ = folder.write_status(&Status { memory: None, ending: None, ..self.status() });
        let (used, published) = (stopped.used, instance.gateway.published());
        let phase =
            if is_idle { Phase::Idle(Arc::new(Dormant { stopped, grants, published })) } else { Phase::Stopped };
        let mut state = lock(&self.state);
        (state.phase, state.used) = (phase, used);
        drop(state);
        vm.monitor.end(folder.was_stopped());
        instance.end(Reason::Stopped, None, caught_up);
        vm.monitor.kill_and_wait();
        let _ = scratch::remove_old(&folder.0, 0);
        Ok(())
    }
}
