//! What each kind of fault does when it starts and ends.

use super::{Entry, Mistake};
use crate::Daemon;
use fauxband_fabric::Damage;
use fauxband_protocol::faults::{FaultId, FaultKind, FaultPhase};
use fauxband_wire::ib::{LinkSpeed, LinkWidth};
use std::time::Instant;

impl Daemon {
    pub(super) fn apply_fault(&mut self, id: FaultId) -> Result<(), Mistake> {
        let entry = self.faults.entry(id);
        let (spec, target) = (entry.spec.clone(), entry.target.clone());
        match spec.kind {
            FaultKind::Impair(what) => self
                .impair(id, &target.ports, spec.qp, what, spec.seed)
                .map_err(|reason| Mistake::new(reason, "see `fauxband fault list`"))?,
            FaultKind::LinkDown | FaultKind::DeadSwitch => self.damage(id, Some(Damage::Cut)),
            FaultKind::Flap { .. } => self.flap(id),
            FaultKind::Speed { speed, width } => {
                let (width, speed) =
                    (width.unwrap_or(LinkWidth::X12), speed.unwrap_or(LinkSpeed::Ndr));
                self.damage(id, Some(Damage::Slow(width, speed)));
            }
            _ => return Err(Mistake::new("fauxband does not have that fault", "choose another")),
        }
        Ok(())
    }

    pub(super) fn undo_fault(&mut self, id: FaultId) {
        match self.faults.entry(id).spec.kind {
            FaultKind::Impair(_) => self.unimpair(id),
            _ => self.damage(id, None),
        }
    }

    pub(super) fn hits_of(&self, id: FaultId, entry: &Entry) -> u64 {
        match entry.spec.kind {
            FaultKind::Impair(_) if entry.phase == FaultPhase::Active => self.packets_hit(id),
            _ => entry.hits,
        }
    }

    fn damage(&mut self, id: FaultId, damage: Option<Damage>) {
        let entry = self.faults.entry(id);
        for &port in &entry.target.ports {
            self.kernel.subnet.set_damage(port, id.0, damage);
            entry.hits += u64::from(damage.is_some());
        }
    }

    /// Takes a flapping link down, or lets it up again.
    pub(super) fn flap(&mut self, id: FaultId) {
        let entry = self.faults.entry(id);
        let FaultKind::Flap { period, times } = entry.spec.kind else { return };
        entry.next_step = Some(Instant::now() + period / 2);
        entry.is_down = !entry.is_down;
        let (is_down, flaps) = (entry.is_down, entry.hits / entry.target.ports.len() as u64);
        self.damage(id, is_down.then_some(Damage::Cut));
        if !is_down && times == Some(flaps) {
            self.end_fault(id);
        }
    }
}
