//! A message's private data: the program's own, behind the IP addresses where it has those.

use super::address::Address;
use super::id::Id;
use fauxband_transport::adapter::{Cause, Refusal};
use fauxband_wire::bits::Field;
use fauxband_wire::ib::{Gid, Guid};
use fauxband_wire::layout::read_any_length;
use fauxband_wire::mad::communication::IpHeader;
use fauxband_wire::ucma::ConnectionParameters;
use std::net::{IpAddr, SocketAddr};

pub const IP_HEADER: usize = IpHeader::BITS / 8;

/// `header` and then the program's private data, in a field of `N` bytes.
pub fn private_data<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N], Refusal> {
    let (asked, limit) = (data.len() as u64, (N - header.len()) as u64);
    if asked > limit {
        return Err(Refusal::invalid(Cause::OverLimit {
            what: "the private data's length",
            asked,
            limit,
        }));
    }
    Ok(read_any_length(&[header, data].concat()))
}

pub fn given_data(parameters: &ConnectionParameters) -> &[u8] {
    &parameters.private_data[..parameters.private_data_len.into()]
}

/// A program gets the whole field, however much of it the peer filled.
pub fn carrying(data: &[u8]) -> ConnectionParameters {
    let (private_data, private_data_len) = (read_any_length(data), data.len() as u8);
    ConnectionParameters { private_data, private_data_len, ..Default::default() }
}

/// Empty between InfiniBand addresses.
pub fn ip_header(id: &Id) -> Vec<u8> {
    let (Address::Ip(from), Address::Ip(to)) = (id.source, id.destination) else {
        return Vec::new();
    };
    let field = |address: IpAddr| match address {
        IpAddr::V4(address) => Gid::new(0, Guid(address.to_bits().into())),
        IpAddr::V6(address) => Gid(address.octets()),
    };
    let (source, destination, source_port) = (field(from.ip()), field(to.ip()), from.port());
    let (ip_version, mut bytes) = (if from.is_ipv4() { 4 } else { 6 }, vec![0; IP_HEADER]);
    IpHeader { ip_version, source_port, source, destination, ..Field::ZERO }.encode(&mut bytes);
    bytes
}

/// The receiver's address and the sender's.
pub fn addresses_in(private_data: &[u8], port: u16) -> Option<[Address; 2]> {
    let header = IpHeader::decode(private_data);
    let address = |field: Gid| match (header.version, header.ip_version) {
        (0, 4) => Some(IpAddr::from((field.guid().0 as u32).to_be_bytes())),
        (0, 6) => Some(IpAddr::from(field.0)),
        _ => None,
    };
    let ends =
        [(address(header.destination)?, port), (address(header.source)?, header.source_port)];
    Some(ends.map(|end| Address::Ip(SocketAddr::from(end))))
}
