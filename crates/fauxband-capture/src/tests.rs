use crate::checks::{icrc, vcrc};
use crate::{Pcap, WHOLE_PACKETS};
use fauxband_link::{Framing, Links, Owner, Record};
use fauxband_transport::context::Path;
use fauxband_transport::headers::Headers;
use fauxband_wire::bits::Field;
use fauxband_wire::headers::Lrh;
use fauxband_wire::ib::{Guid, Lid, Pkey, Psn, Qpn};

const PCAP: Pcap = Pcap { is_ethernet: false, snap_length: WHOLE_PACKETS, epoch: 0 };

/// The packets in what follows a file's header.
fn packets(mut rest: &[u8]) -> Vec<&[u8]> {
    let mut all = Vec::new();
    while let Some(header) = rest.split_off(..16) {
        let captured = u32::from_le_bytes(header[8..12].try_into().unwrap());
        let (erf, packet) = rest.split_off(..captured as usize).unwrap().split_at(16);
        all.push(&packet[..packet.len().min(u16::from_be_bytes([erf[14], erf[15]]).into())]);
    }
    all
}

fn has_right_crcs(packet: &[u8]) -> [bool; 2] {
    let is_global = Lrh::decode(packet).next_header == Lrh::NEXT_IS_GRH;
    let (framing, end) = (if is_global { Framing::Global } else { Framing::Local }, packet.len());
    [
        icrc(framing, &packet[..end - 6]) == packet[end - 6..end - 2],
        vcrc(&packet[..end - 2]) == packet[end - 2..],
    ]
}

fn record(length: u32) -> Record {
    let (links, qps) = (Links::alone(1, 0).unwrap(), (Qpn(0x48), Qpn(0x49)));
    links.port(0).install(Owner::Adapter(0), Guid(1), 1, Guid(1));
    let envelope = links.envelope((0, None), &Path { dlid: Lid(2), ..Path::default() }, qps);
    let headers = Headers::of_datagram(qps, 0, Pkey::DEFAULT, Psn(0xff_ffff));
    Record::new(envelope, (length, 256), |_| headers)
}

fn file_of(pcap: &Pcap, record: Record) -> Vec<u8> {
    let (record, mut out) = (record.snapped(pcap.snap_length), Vec::new());
    let payload: Vec<u8> = (0..record.length()).map(|at| (at % 251) as u8).collect();
    pcap.append(&mut out, &record, &record.keep_of(&payload), u64::MAX);
    out
}

/// `infiniband.cap` of the Wireshark wiki's sample captures, taken from a real cable.
#[test]
#[ignore = "reads ../shared"]
fn both_crcs_agree_with_a_real_capture() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/infiniband.pcap");
    let file = std::fs::read(path).unwrap();
    let checks: Vec<[bool; 2]> = packets(&file[24..]).into_iter().map(has_right_crcs).collect();
    assert_eq!(checks, [[true; 2]; 43]);
}

/// The first ACK of that capture.
#[test]
fn both_crcs_agree_with_a_real_packet() {
    let words = [0x0002_0004, 0x0007_0001, 0x1140_ffff, 0x0087_0408, 0x00d4_0a55, 0x1f00_0001_u32];
    let packet = [words.map(u32::to_be_bytes).as_flattened(), b"\xa8\x03\x55\x50\x30\x81"].concat();
    assert_eq!(has_right_crcs(&packet), [true; 2]);
}

#[test]
fn only_a_corrupted_packet_has_wrong_crcs() {
    for (length, is_corrupted) in [(0, false), (0, true), (513, false), (513, true)] {
        let file = file_of(&PCAP, record(length).corrupted(is_corrupted));
        for packet in packets(&file) {
            assert_eq!(has_right_crcs(packet), [!is_corrupted; 2]);
            assert_eq!(usize::from(Lrh::decode(packet).words) * 4 + 2, packet.len());
        }
    }
}

#[test]
fn a_snap_length_keeps_just_the_start_of_each_packet() {
    let whole = file_of(&PCAP, record(513));
    for snap_length in [1, 20, 28, 29, 35, 37, 100, 283, 284, 289, 290] {
        let cut = file_of(&Pcap { snap_length, ..PCAP }, record(513));
        let starts =
            packets(&whole).into_iter().map(|it| &it[..it.len().min(snap_length as usize)]);
        assert_eq!(packets(&cut), starts.collect::<Vec<&[u8]>>(), "{snap_length}");
    }
}

#[test]
fn a_file_that_was_cut_short_ends_at_its_last_whole_packet() {
    let (file, one) = (file_of(&PCAP, record(512)), 32 + 290);
    let ends = [0, one - 1, one, one + 20, 2 * one].map(|end| Pcap::whole_packets(&file[..end]));
    assert_eq!(ends, [(0, 0), (0, 0), (1, one), (1, one), (2, 2 * one)]);
}
