//! umad files, as a program uses them.

use super::*;
use crate::tests::machine::Program;
use fauxband_protocol::FileId;
use fauxband_transport::adapter::Stop;
use fauxband_wire::umad::{Header, REGISTER_AGENT2, Register2};

pub fn errno(stop: Stop) -> Errno {
    match stop {
        Stop::Refused(refusal) => refusal.errno,
        Stop::Again => panic!("it waits, though no lock is held"),
    }
}

pub fn ioctl(kernel: &mut Kernel, file: FileId, request: u32, bytes: &[u8]) -> Result<(), Errno> {
    let mut program = Program::new(Default::default());
    program.bytes(0, bytes.len()).unwrap().copy_from_slice(bytes);
    kernel.umad_ioctl(file, &mut program, request, 0).map_err(errno)
}

/// Agent 0 is a client on QP 0, and 1 and 2 are clients on QP 1, the second with RMPP.
pub fn open(kernel: &mut Kernel, port: PortId) -> FileId {
    let file = FileId(port.into());
    kernel.open_umad(file, port);
    for (qpn, rmpp_version) in [(0, 0), (1, 0), (1, 1)] {
        let request = Register2 { qpn, rmpp_version, ..Register2::default() };
        ioctl(kernel, file, REGISTER_AGENT2, request.as_bytes()).unwrap();
    }
    file
}

/// From the agent that [`open`] made for its class.
pub fn header_for(mad: &Mad, lid: Lid) -> Header {
    let qpn = u32::from(!class::is_smp(mad.header.class));
    let id = qpn + u32::from(class::rmpp_headers(mad.header.class).is_some());
    Header { id, qpn: qpn.into(), lid: lid.0.into(), timeout_ms: 10, ..Header::default() }
}

pub fn written(header: &Header, mad: &Mad) -> Vec<u8> {
    [header.as_bytes(), mad.as_bytes()].concat()
}
