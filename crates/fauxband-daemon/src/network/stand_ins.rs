//! The loopback addresses and the ports that stand in for a fabric's own.
//!
//! Fabrics keep apart by claims, which are names of abstract Unix sockets. Like the loopback
//! interface itself, those belong to a network namespace, whatever the user, and a claim ends with
//! its holder. Nothing listens on them.

use fauxband_protocol::*;
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// How many addresses one claim is for.
const SPAN: u32 = 1024;

/// It holds nothing where such sockets are forbidden, and fabrics are then apart only by chance.
pub struct Claim {
    _socket: Option<OwnedFd>,
}

impl Claim {
    /// `None` if another fabric has it.
    pub fn take(what: &str, number: u32) -> Option<Self> {
        let attempt = || {
            let name = format!("fauxband/{what}/{number}");
            let socket =
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| socket)
        };
        match attempt() {
            Err(Errno::ADDRINUSE) => None,
            outcome => Some(Self { _socket: outcome.ok() }),
        }
    }
}

pub struct StandIns {
    pub block: AddressBlock,
    _claims: Vec<Claim>,
    /// The port that each stands for, which never changes.
    ports: BTreeMap<u16, u16>,
    first_port: usize,
    map: File,
}

impl StandIns {
    /// A different `seed` keeps a fabric away from the sockets that an earlier one left.
    pub fn new(directory: &Path, count: u32, seed: u32) -> io::Result<Self> {
        let (start, end) = (STAND_IN_ADDRESSES.start.to_bits(), STAND_IN_ADDRESSES.end.to_bits());
        let needed = (count + 1).div_ceil(SPAN);
        let places = (end - start) / SPAN - needed;
        let claim = |place: u32| {
            let claims = (place..place + needed).map(|span| Claim::take("addresses", span));
            Some((start + place * SPAN + 1, claims.collect::<Option<Vec<Claim>>>()?))
        };
        let (first, claims) =
            (0..places)
                .find_map(|step| claim((seed % places + step) % places))
                .ok_or_else(|| io::Error::other("other fabrics have all the loopback addresses"))?;

        let map = File::create(directory.join(NETWORK_FILE))?;
        map.set_len(size_of::<NetworkMap>() as u64)?;
        map.write_all_at(&first.to_ne_bytes(), offset_of!(NetworkMap, first) as u64)?;
        map.write_all_at(&count.to_ne_bytes(), offset_of!(NetworkMap, count) as u64)?;
        Ok(Self {
            block: AddressBlock { first, count },
            _claims: claims,
            ports: BTreeMap::new(),
            first_port: seed as usize % STAND_IN_PORTS.len(),
            map,
        })
    }

    pub fn shown_port(&self, real: u16) -> u16 {
        self.ports.get(&real).copied().unwrap_or(real)
    }

    /// The real ports that could be shown as `port`, best first.
    pub fn candidates(&self, port: u16) -> impl Iterator<Item = u16> + use<> {
        let itself = (self.shown_port(port) == port).then_some(port);
        let taken = self.ports.clone();
        let known: Vec<u16> = taken.keys().copied().filter(|real| taken[real] == port).collect();
        let fresh = STAND_IN_PORTS.cycle().skip(self.first_port).take(STAND_IN_PORTS.len());
        itself.into_iter().chain(known).chain(fresh.filter(move |real| !taken.contains_key(real)))
    }

    pub fn assign(&mut self, real: u16, port: u16) -> io::Result<()> {
        if real == port || self.ports.insert(real, port).is_some() {
            return Ok(());
        }
        let place = usize::from(real - STAND_IN_PORTS.start()) * size_of::<u16>();
        let stands_for = offset_of!(NetworkMap, stands_for) + place;
        self.map.write_all_at(&port.to_ne_bytes(), stands_for as u64)?;
        self.map
            .write_all_at(&[1], (offset_of!(NetworkMap, has_stand_in) + usize::from(port)) as u64)
    }
}
