//! What a program reads from a umad file, and when.

use super::files::{header_for, open, written};
use super::*;
use crate::UmadFile;
use crate::tests::machine::Program;
use fauxband_wire::layout::read_any_length;
use fauxband_wire::mad::administration::attribute::NODE;
use fauxband_wire::memory::Extent;
use fauxband_wire::umad::Header;

/// Also returns the header that is in the buffer afterwards.
fn read(file: &mut UmadFile, room: usize) -> (Result<u64, Errno>, Header) {
    let mut program = Program::new(Default::default());
    let outcome = file.read(&mut program, Extent::new(0, room as u64));
    (outcome, read_any_length(program.bytes(0, Header::LONG).unwrap()))
}

#[test]
fn a_table_that_does_not_fit_tells_its_length_and_stays() {
    let mut kernel = kernel_of(star());
    kernel.start_manager().unwrap();
    let (id, mad) = (open(&mut kernel, 0), Mad::request(3, method::GET_TABLE, NODE, 0));
    kernel.umad_write(id, &written(&header_for(&mad, Lid(3)), &mad)).unwrap();
    assert_eq!(kernel.settle().umad_files, [id]);
    let (file, length) = (kernel.umad_file(id).unwrap(), Header::LONG + 56 + 3 * 112);
    assert_eq!(read(file, Header::LONG + Mad::LENGTH - 1).0, Err(Errno::EINVAL));
    let (outcome, header) = read(file, length - 1);
    assert_eq!((outcome, header.length, header.id), (Err(Errno::ENOSPC), length as u32, 2));
    assert_eq!(
        [read(file, length).0, read(file, length).0],
        [Ok(length as u64), Err(Errno::EAGAIN)]
    );
}

#[test]
fn a_timeout_is_read_as_the_requests_own_headers() {
    let mut kernel = kernel_of(star());
    let (id, mad) = (open(&mut kernel, 0), directed(&[1, 9]));
    let sent = Header { retries: 1, length: 7, ..header_for(&mad, Lid::PERMISSIVE) };
    kernel.umad_write(id, &written(&sent, &mad)).unwrap();
    for (now, files) in [(10, 0), (19, 0), (20, 1)] {
        kernel.advance(now * MILLISECOND);
        assert_eq!(kernel.settle().umad_files.len(), files);
    }
    let (outcome, header) = read(kernel.umad_file(id).unwrap(), 1000);
    assert_eq!(outcome, Ok(Header::LONG as u64 + 24));
    assert_eq!(header.as_bytes(), Header { status: Errno::ETIMEDOUT.0 as u32, ..sent }.as_bytes());
}

#[test]
fn a_program_that_never_reads_cannot_have_long_messages_fill_the_memory() {
    let mut kernel = kernel_of(star());
    let id = open(&mut kernel, 0);
    let file = kernel.umad_file(id).unwrap();
    let (agent, message) = (file.agents().next().unwrap(), vec![0; MAX_MESSAGE_BYTES]);
    let mut has_room_for = |length| file.receive(agent, &Peer::default(), &message[..length]);
    assert!((0..3).any(|_| !has_room_for(MAX_MESSAGE_BYTES)));
    assert!(has_room_for(Mad::LENGTH));
}
