//! Taps for `fauxband capture`. The command reads the packets from the region by itself, and its
//! tap lasts for as long as its connection does.

use crate::Daemon;
use crate::connection::ConnectionId;
use fauxband_link::MAX_TAPS;
use fauxband_protocol::Reply;
use fauxband_transport::adapter::Cause;
use rustix::fd::OwnedFd;

impl Daemon {
    pub(crate) fn start_capture(
        &mut self,
        id: ConnectionId,
        place: Option<&str>,
        snap_length: u32,
    ) -> Result<(Reply, Vec<OwnedFd>), Reply> {
        let failed = |reason: String, fix: &str| Reply::Failed { reason, fix: fix.into() };
        let ports = place.map(|place| self.ports_at(place)).transpose()?;
        let region = self.region_file.try_clone();
        let region =
            region.map_err(|_| failed(Cause::OutOfDescriptors.to_string(), "close some"))?;
        self.end_capture(id);
        let subnet = &self.kernel.subnet;
        let tap = subnet.links.open_tap(ports.as_deref(), snap_length).ok_or_else(|| {
            failed(format!("the fabric already has {MAX_TAPS} captures"), "end one of them")
        })?;
        self.connections[id].tap = Some(tap);
        Ok((Reply::Tap { tap, is_ethernet: subnet.is_ethernet() }, vec![region]))
    }

    pub(crate) fn end_capture(&mut self, id: ConnectionId) {
        if let Some(tap) = self.connections.get_mut(id).and_then(|it| it.tap.take()) {
            self.kernel.subnet.links.close_tap(tap);
        }
    }
}
