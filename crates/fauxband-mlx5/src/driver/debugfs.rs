//! What the driver shows in `/sys/kernel/debug/mlx5`, under each adapter's PCI address.

use super::Mlx5Driver;
use crate::firmware::*;
use fauxband_transport::adapter::{DebugFile, Hardware, Outcome, Refusal};

const CONGESTION: &str = "cc_params/";

impl Mlx5Driver {
    pub(super) fn list_debug_files(&mut self, hardware: &mut dyn Hardware) -> Vec<DebugFile> {
        let show = |parameter: &CongestionParameter| {
            let query = QueryCongParams { protocol: parameter.protocol };
            let value = parameter.get(&self.firmware.execute(hardware, KERNEL, query).ok()?).into();
            Some(DebugFile { path: [CONGESTION, parameter.name].concat(), value, writable: true })
        };
        let congestion: Vec<_> = CONGESTION_PARAMETERS.iter().filter_map(show).collect();
        congestion.into_iter().chain(self.delay_drop_files()).collect()
    }

    pub(super) fn set_debug_file(
        &mut self,
        hardware: &mut dyn Hardware,
        path: &str,
        value: u32,
    ) -> Outcome<()> {
        if path == super::ethernet::DELAY_DROP_TIMEOUT {
            self.set_delay_drop_timeout(value);
            return Ok(());
        }
        let name = path.strip_prefix(CONGESTION);
        let parameter = CONGESTION_PARAMETERS.iter().find(|parameter| Some(parameter.name) == name);
        let parameter = parameter.ok_or(Refusal::not_built("such a file"))?;
        let mut values = [0; size_of::<CongestionBlock>()];
        parameter.set(&mut values, value);
        let (protocol, field_select) = (parameter.protocol, parameter.select);
        self.firmware.execute(hardware, KERNEL, ModifyCongParams { protocol, field_select, values })
    }
}
