//! Puts refusals and failures into words, and warns of bugs that a card would let pass.

mod completions;
mod events;
mod fixes;
mod history;
mod posts;
mod queues;
mod record;
mod warnings;

pub use history::History;
pub use record::{Party, Reason, Record};

use crate::Daemon;
use fauxband_kernel::Observed;
use fauxband_protocol::Severity;
use fauxband_transport::adapter::{Cause, Refusal};
use fauxband_transport::context::AdapterId;
use fauxband_transport::report::Report;
use fauxband_wire::ib::Qpn;
use fauxband_wire::memory::{Extent, ProcessId, Unpinned};
use fauxband_wire::verbs::ObjectKind;
use warnings::Warning;

/// What has to be remembered to explain something later.
#[derive(Default)]
pub struct Explainer {
    responders: completions::Responders,
    queues: queues::Queues,
    warnings: warnings::Counts,
    blocked: Vec<events::Blocked>,
    /// The QP that the last command was about, unless that succeeded.
    subject: Option<(ProcessId, Qpn)>,
}

impl Daemon {
    pub(crate) fn party(&self, process: ProcessId) -> Party {
        self.processes.get(&process).map_or_else(Party::default, |process| {
            Party::process(&self.topology().hosts[process.host].name, process.pid)
        })
    }

    pub(crate) fn caller_and_subject(&mut self, process: ProcessId) -> Party {
        let subject = self.explainer.subject.take().filter(|(caller, _)| *caller == process);
        Party { qpn: subject.map(|(_, qpn)| qpn), ..self.party(process) }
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
        match report {
            Report::Failed(failed) => self.explain_failure(owner, failed),
            Report::RefusedPost(refused) => self.explain_post(owner, refused),
            Report::FailedCall { fault, qpn } => self.explain_failed_call(owner, qpn, fault),
            Report::Unmapped { key, region, unmapped } => {
                let warning = Warning::UnmappedWhileRegistered { key, region, unmapped };
                self.warn(self.party(owner), None, warning);
            }
        }
    }

    /// Once for each process and reason.
    pub(crate) fn explain_unpinned(&mut self, id: ProcessId, memory: Extent, why: Unpinned) {
        let Some(process) = self.processes.get_mut(&id).filter(|it| !it.unpinned.contains(&why))
        else {
            return;
        };
        process.unpinned.push(why);
        let words = format!(
            "{memory} are not pinned, because {why}; they are copied by system calls, and an \
             access after their release fails where a card's would not"
        );
        let reason = Reason::plain("unpinned", words).with("why", why);
        self.add_record(Record { who: self.party(id), ..Record::general(Severity::Note, reason) });
    }

    /// For each command, before its process is answered.
    pub(crate) fn take_observations(&mut self, process: ProcessId, all: Vec<Observed>) {
        self.explainer.subject = None;
        for observed in all {
            match observed {
                Observed::Subject(qpn) => self.explainer.subject = Some((process, qpn)),
                Observed::QpCreated(qp) => self.note_new_qp(process, qp),
                Observed::QpModified(request) => {
                    self.explainer.subject = None;
                    self.note_change_of_qp(&request);
                }
                Observed::Destroyed { name, events, by_close } => {
                    match name {
                        (ObjectKind::Qp, slot) => self.note_end_of_qp(slot, by_close),
                        (ObjectKind::Cq, slot) => self.explainer.queues.forget_cq(slot),
                        _ => {}
                    }
                    if let Some(events) = events {
                        self.check_events(process, events, by_close);
                    }
                }
            }
        }
    }
}
