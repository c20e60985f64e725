//! From a RoCE address vector to the Ethernet address that its packets go to.

use fauxband_fabric::Subnet;
use fauxband_link::PortId;
use fauxband_transport::adapter::{Cause, Refusal};
use fauxband_wire::Errno;
use fauxband_wire::ib::Gid;
use fauxband_wire::net::{self, Mac, roce_gid};
use std::net::IpAddr;

/// `global` is the source GID's index and the destination GID. `None` on InfiniBand.
pub fn next_hop(
    subnet: &Subnet,
    port: PortId,
    global: Option<(u8, Gid)>,
) -> Result<Option<Mac>, Refusal> {
    if !subnet.is_ethernet() {
        return Ok(None);
    }
    let (index, theirs) = global.ok_or(Refusal::invalid(Cause::RoceWithoutGrh))?;
    let own = subnet.links.port(port).gid(index).filter(|gid| gid.is_assigned());
    let own = own.ok_or(Refusal::new(Errno::ENODATA, Cause::EmptyGid(index.into())))?;
    let address = theirs.address();
    if theirs.is_multicast() {
        return Ok(Some(Mac::MULTICAST));
    } else if own.address().is_ipv4() != address.is_ipv4() && roce_gid::version(index) == 2 {
        return Err(Refusal::invalid(Cause::MixedFamilies { index, own, theirs }));
    }
    let is_on_link = match address {
        IpAddr::V4(address) => net::is_in_network(address),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let errno = if is_on_link { Errno::ETIMEDOUT } else { Errno::ENETUNREACH };
    let found =
        subnet.neighbour(port, address).ok_or(Refusal::new(errno, Cause::NoNeighbour(address)));
    Ok(Some(subnet.mac(found?)))
}
