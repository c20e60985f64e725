//! What the RDMA core asks of a driver that has raw Ethernet queues.

use super::{Call, Created, Hardware, Outcome, QpRequest};
use crate::context::Slot;
use crate::ethernet::Pattern;
use fauxband_wire::uverbs::ethernet::ModifyWq;

#[derive(Clone, Copy, Debug)]
pub struct WqRequest {
    pub pd: u32,
    pub cq: u32,
    pub max_wr: u32,
    pub flags: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlowKind {
    #[default]
    Normal,
    /// These two take what no normal rule has taken.
    AllDefault,
    MulticastDefault,
    Sniffer,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct FlowRequest {
    pub kind: FlowKind,
    pub port: u8,
    pub priority: u16,
    pub is_outbound: bool,
    /// It takes a copy, and leaves the frame to later rules.
    pub copies: bool,
    pub drops: bool,
    pub tag: Option<u32>,
    pub pattern: Pattern,
}

/// Its QPs are modified, queried and destroyed as any others are.
pub trait EthernetDriver {
    /// The slot is the send queue's. If there is a receive queue too, its slot comes second.
    fn create_raw_qp(
        &mut self,
        call: &mut Call<'_>,
        request: &QpRequest,
    ) -> Outcome<(Created, Option<Slot>)>;
    /// One that only spreads frames over the work queues of a table.
    fn create_rss_qp(&mut self, call: &mut Call<'_>, table: u32) -> Outcome<Created>;

    fn create_wq(&mut self, call: &mut Call<'_>, request: WqRequest) -> Outcome<Created>;
    fn modify_wq(&mut self, call: &mut Call<'_>, wq: u32, request: &ModifyWq) -> Outcome<()>;
    fn create_table(&mut self, call: &mut Call<'_>, wqs: Vec<u32>) -> Outcome<u32>;
    fn create_flow(&mut self, call: &mut Call<'_>, qp: u32, request: FlowRequest) -> Outcome<u32>;

    /// A frame has waited for a receive for as long as it may.
    fn drop_delay_is_over(&mut self, hardware: &mut dyn Hardware);
}
