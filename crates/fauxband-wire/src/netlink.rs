//! Netlink's messages and attributes, whatever the protocol (`linux/netlink.h`).

use zerocopy::{FromBytes, Immutable, IntoBytes};

crate::c_structs! {
    struct Header = nlmsghdr {
        nlmsg_len: u32, nlmsg_type: u16, nlmsg_flags: u16, nlmsg_seq: u32, nlmsg_pid: u32,
    }
    struct AttributeHeader = nlattr { nla_len: u16, nla_type: u16 }
    struct Address = sockaddr_nl { nl_family: u16, nl_pad: u16, nl_pid: u32, nl_groups: u32 }
}

pub const FAMILY: u16 = 16;

pub const NOOP: u16 = 1;
pub const ERROR: u16 = 2;
pub const DONE: u16 = 3;
/// Lower types are netlink's own.
pub const FIRST_PROTOCOL_TYPE: u16 = 0x10;

pub mod flag {
    pub const REQUEST: u16 = 1;
    pub const MULTI: u16 = 2;
    pub const ACK: u16 = 4;
    /// Either bit asks for a dump.
    pub const DUMP: u16 = 0x300;
    /// An acknowledgement has only the header of its request.
    pub const CAPPED: u16 = 0x100;
}

const ALIGNMENT: usize = 4;
/// The bits above say how the value is encoded.
const ATTRIBUTE_TYPE: u16 = 0x3fff;

/// Takes a record of `length` bytes and its padding, and returns what follows its header, an `H`.
fn take_record<'a, H>(bytes: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(size_of::<H>()..length)?;
    *bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    Some(body)
}

/// Each header with its payload. Like Linux, it stops in silence at a length that does not fit.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(datagram).ok()?;
        Some((header, take_record::<Header>(&mut datagram, header.nlmsg_len as usize)?))
    })
}

/// Each type with its value, up to a length that does not fit.
pub fn attributes(mut payload: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = AttributeHeader::read_from_prefix(payload).ok()?;
        let value = take_record::<AttributeHeader>(&mut payload, header.nla_len.into())?;
        Some((header.nla_type & ATTRIBUTE_TYPE, value))
    })
}

/// A message's payload, or the inside of a nested attribute.
#[derive(Clone, Debug, Default)]
pub struct Payload(pub Vec<u8>);

impl Payload {
    pub fn put(&mut self, kind: u16, value: impl IntoBytes + Immutable) -> &mut Self {
        self.put_bytes(kind, value.as_bytes())
    }

    pub fn put_text(&mut self, kind: u16, text: &str) -> &mut Self {
        self.put_bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn put_bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        let nla_len = (size_of::<AttributeHeader>() + value.len()) as u16;
        self.0.extend(AttributeHeader { nla_len, nla_type: kind }.as_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }
}

/// The header's length is filled in.
pub fn message(header: Header, payload: &[u8]) -> Vec<u8> {
    let header = Header { nlmsg_len: (size_of::<Header>() + payload.len()) as u32, ..header };
    let mut bytes = [header.as_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

#[test]
fn layouts_match_the_c_headers() {
    crate::layout::check_against_headers(&["linux/netlink.h"], LAYOUTS).unwrap();
}
