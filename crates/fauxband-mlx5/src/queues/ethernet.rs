//! What is special to raw Ethernet queues in their entries.

use super::layout::Cqe;
use fauxband_transport::ethernet::{Checksums, FrameReport, protocol};
use fauxband_transport::work::WorkRequest;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

const INSERT_IP_CHECKSUM: u8 = 1 << 6;
const INSERT_TRANSPORT_CHECKSUM: u8 = 1 << 7;

/// `struct mlx5_wqe_eth_seg`, up to the frame's first bytes.
#[derive(FromBytes)]
#[repr(C)]
struct EthernetSegment {
    parser_offsets: U32,
    cs_flags: u8,
    parser_flags: u8,
    mss: U16,
    metadata: U32,
    inline_hdr_sz: U16,
}

/// Takes the Ethernet segment off the start of a send's segments.
#[cold]
pub fn take_segment<'a>(segments: &'a [u8], into: &mut WorkRequest) -> Option<&'a [u8]> {
    let (segment, rest) = EthernetSegment::read_from_prefix(segments).ok()?;
    let length = usize::from(segment.inline_hdr_sz.get());
    into.inline.try_extend_from_slice(rest.get(..length)?).ok()?;
    into.checksums = Checksums {
        ip: segment.cs_flags & INSERT_IP_CHECKSUM != 0,
        transport: segment.cs_flags & INSERT_TRANSPORT_CHECKSUM != 0,
    };
    segments.get((size_of::<EthernetSegment>() + length).next_multiple_of(super::SEGMENT)..)
}

/// Linux's `struct mlx5_cqe64`, which names more of a frame's completion than libmlx5's does.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct FrameCqe {
    offloads: [u8; 12],
    rss_hash_result: U32,
    rss_hash_type: u8,
    addressing: [u8; 11],
    hds_ip_ext: u8,
    l4_l3_hdr_type: u8,
    vlan_info: U16,
    common: [u8; 24],
    /// In place of the QP's number.
    flow_tag: U32,
    end: [u8; 4],
}

#[cold]
pub fn describe_frame(cqe: Cqe, report: &FrameReport) -> Cqe {
    const L2_OK: u8 = 1;
    const TCP_ACK: u16 = 1 << 4;
    let mut cqe: FrameCqe = transmute!(cqe);
    let FrameReport { marks, stripped_vlan, fields, checksums } = report;
    let (is_ipv4, is_ipv6) = (fields.ip_version == 4, fields.ip_version == 6);
    let (is_tcp, is_udp) = (fields.protocol == protocol::TCP, fields.protocol == protocol::UDP);
    let l4_type = match () {
        () if is_tcp && fields.tcp_flags.get() & TCP_ACK != 0 => 4,
        () => u8::from(is_tcp) + 2 * u8::from(is_udp),
    };
    let l3_type = u8::from(is_ipv6) + 2 * u8::from(is_ipv4);
    let hashed = |count: u16, kind: u8| if count == 0 { 0 } else { kind };
    cqe.rss_hash_result = marks.hash.into();
    cqe.rss_hash_type = hashed(marks.hashed_addresses, 1 + u8::from(is_ipv6)) << 2
        | hashed(marks.hashed_ports, 1 + u8::from(is_udp)) << 6;
    cqe.hds_ip_ext = L2_OK | u8::from(checksums.ip) << 1 | u8::from(checksums.transport) << 2;
    cqe.l4_l3_hdr_type =
        l4_type << 4 | l3_type << 2 | fields.is_fragment << 1 | u8::from(stripped_vlan.is_some());
    cqe.vlan_info = stripped_vlan.unwrap_or(0).into();
    cqe.flow_tag = marks.tag.into();
    transmute!(cqe)
}
