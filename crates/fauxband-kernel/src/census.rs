//! What programs hold, over all adapters.

use crate::Kernel;
use fauxband_transport::context::{AdapterId, Slot};
use fauxband_wire::ib::Qpn;
use fauxband_wire::memory::ProcessId;
use fauxband_wire::verbs::{ObjectKind, Service};

pub struct ListedQp {
    pub adapter: AdapterId,
    pub slot: Slot,
    pub qpn: Qpn,
    pub service: Service,
    pub creator: ProcessId,
}

impl Kernel {
    pub fn qps(&self) -> Vec<ListedQp> {
        let of_files = self.files.values().flat_map(|file| {
            file.objects.all(ObjectKind::Qp).filter_map(|(slot, qp)| {
                let (adapter, qpn) = (file.adapter, Qpn(qp.number));
                Some(ListedQp { adapter, slot, qpn, service: qp.service?, creator: qp.creator })
            })
        });
        of_files.collect()
    }
}
