//! The end of a device that IDs are bound to.

use super::ConnectionManager;
use super::channels::event;
use super::id::{Key, State};
use fauxband_link::PortId;
use fauxband_wire::ucma::EventKind;
use std::ops::Range;

impl ConnectionManager {
    /// Their peers cannot be told. A listener on every address goes on, for the other devices.
    pub fn lose_device(&mut self, ports: Range<PortId>) {
        self.early.retain(|request| !ports.contains(&request.port));
        let bound = self.ids.iter().filter(|(_, id)| id.port.is_some_and(|it| ports.contains(&it)));
        let mut keys: Vec<Key> = bound.map(|(&key, _)| key).collect();
        keys.sort_unstable();
        for key in keys {
            if let &mut super::Id { state: State::ResolvingRoute, port: Some(port), .. } =
                self.id(key)
            {
                self.output.cancelled.push((port, key));
            }
            self.enter(key, State::Closed);
            self.raise(key, event(EventKind::DeviceRemoval, 0));
        }
    }
}
