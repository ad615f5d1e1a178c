//! The end of a `run`: the network closes, the workspace is applied, the outputs are copied, and the audit log ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Instance;
use super::learn::Lesson;
use crate::agent::{ExitCallback, Outputs, Transport};
use crate::audit::{Event, Reason};
use crate::base::{Error, ErrorKind};
use crate::types::{Ending, Moment, Phases, Report, Trace};

/// A second Ctrl-C that was meant for the command must not cost its work, which is usually read by then.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// Ends the sandbox when its command has ended, or has been dropped.
pub struct Teardown {
    pub instance: Arc<Instance>,
    pub applies: bool,
    pub outputs: Outputs,
    /// Those before the command's.
    pub phases: Phases,
    pub started: Instant,
    pub traced_from: Option<Moment>,
    pub lesson: Option<Lesson>,
}

impl ExitCallback for Teardown {
    fn on_exit(&self, report: &mut Report, has_unsent: bool) {
        let Instance { vm, workspace, audit, .. } = &*self.instance;
        self.instance.close_network(has_unsent);
        report.start = Some(vm.origin);
        report.phases = Phases { command: self.started.elapsed(), ..self.phases };
        report.trace = self.traced_from.map(|from| Trace::new(from, report.phases, vm.monitor.measurements()).into());
        report.host = vm.monitor.usage();
        if let Some(workspace) = workspace.as_ref().filter(|_| self.applies) {
            workspace.apply_or_save(vm.clone(), report);
        }
        if !self.outputs.is_empty() {
            let limit = vm.shape.disk.saturating_add(vm.shape.memory).saturating_add(vm.guest.image.len);
            self.outputs.fetch(&(vm.clone() as Arc<dyn Transport>), limit, report);
        }
        let reason = Reason::of_ending(report.ending);
        let mut caught_up = false;
        if let Some(audit) = audit {
            if let Some(applied) = report.apply.as_deref() {
                audit.log().note(&Event::Apply(applied.clone()));
            }
            caught_up = reason == Reason::Finished && audit.catch_up();
        }
        self.instance.end(reason, Some(report), caught_up);
        if let Some(lesson) = self.lesson.as_ref().filter(|_| report.ending == Ending::Exit) {
            lesson.learn_from(vm);
        }
    }

    fn interrupt(&self) {
        let workspace = self.instance.workspace.as_ref();
        if workspace.is_some_and(|workspace| workspace.is_fetching_after(LAST_CHANCE))
            || self.outputs.is_fetching_after(LAST_CHANCE)
        {
            self.instance.vm.monitor.end(Error::new(
                ErrorKind::Limit,
                "a signal came while the guest's files were read",
                "",
            ));
        }
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        self.instance.end(Reason::Abandoned, None, false);
    }
}
