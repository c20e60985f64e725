//! Puts refusals and failures into words, and warns of bugs that a card would let pass.

mod completions;
mod fixes;
mod history;
mod record;

pub use history::History;
pub use record::{Party, Reason, Record};

use crate::Daemon;
use fauxband_protocol::Severity;
use fauxband_transport::adapter::{Cause, Refusal};
use fauxband_transport::context::AdapterId;
use fauxband_transport::report::Report;
use fauxband_wire::memory::ProcessId;

/// What has to be remembered to explain something later.
#[derive(Default)]
pub struct Explainer {
    responders: completions::Responders,
}

impl Daemon {
    pub(crate) fn party(&self, process: ProcessId) -> Party {
        self.processes.get(&process).map_or_else(Party::default, |process| Party {
            node: Some(self.topology().hosts[process.host].name.clone()),
            pid: Some(process.pid),
            qpn: None,
        })
    }

    fn host_of(&self, adapter: AdapterId) -> Option<String> {
        let node = self.kernel.subnet.adapters().get(adapter as usize)?;
        let host = self.topology().hosts.iter().find(|host| host.adapters.contains(node))?;
        Some(host.name.clone())
    }

    pub(crate) fn explain_refusal(&mut self, who: Party, call: &str, refusal: &Refusal) {
        let mut cause = &refusal.cause;
        while let Cause::Firmware { cause: inner, .. } = cause {
            cause = inner;
        }
        let fix = fixes::of_cause(cause).filter(|_| !refusal.routine);
        let reason = Reason::of(cause, &refusal.cause, fix);
        let severity = if refusal.routine { Severity::Routine } else { Severity::Failure };
        self.add_record(Record { severity, ..Record::refusal(who, call, refusal.errno, reason) });
    }

    pub(crate) fn take_report(&mut self, owner: ProcessId, report: Report) {
        if let Report::Failed(failed) = report {
            self.explain_failure(owner, failed);
        }
    }
}
