//! `ibnetdiscover`'s output, plain or grouped, and ibsim's net files, which extend it.

use super::cursor::{Cursor, description};
use super::draft::{Draft, NO_ADDRESS, NO_GUID, Plug};
use super::net_lines::{self, Enabled, Mask, Port};
use super::text::{self, Line};
use crate::error::quote;
use crate::names::{folded, parse_guid};
use crate::write::{CLOSING_REMARK, OPENING_REMARK};
use crate::{Address, End, Error, Node, NodeId, NodeKind};
use fauxband_wire::ib::Guid;
use std::collections::HashMap;

#[derive(Clone, Copy)]
enum Setting {
    Vendor,
    Device,
    SystemGuid,
    Guid(NodeKind),
    Enable(Mask),
    Module,
}

const SETTINGS: [(&str, Setting); 11] = [
    ("vendid", Setting::Vendor),
    ("devid", Setting::Device),
    ("sysimgguid", Setting::SystemGuid),
    ("switchguid", Setting::Guid(NodeKind::Switch)),
    ("caguid", Setting::Guid(NodeKind::Adapter)),
    ("hcaguids", Setting::Guid(NodeKind::Adapter)),
    ("rtguid", Setting::Guid(NodeKind::Router)),
    ("width", Setting::Enable(Mask::Width)),
    ("speed", Setting::Enable(Mask::Speed)),
    ("extspeed", Setting::Enable(Mask::ExtendedSpeed)),
    ("module", Setting::Module),
];

/// Those of ibsim's console commands that change the fabric.
const COMMANDS: [&str; 8] =
    ["Link", "Relink", "Unlink", "Clear", "Guid", "Baselid", "Error", "PerformanceSet"];

/// What port lines call a node.
#[derive(PartialEq, Eq, Hash)]
enum Id {
    Guid(Guid),
    Name(String),
}

impl Id {
    fn new(text: &str) -> Self {
        match parse_guid(text).filter(|&guid| guid != NO_GUID && text.contains('-')) {
            Some(guid) => Self::Guid(guid),
            None => Self::Name(folded(text)),
        }
    }
}

/// The settings that hold for the next node only.
#[derive(Default)]
struct Preamble {
    last_line: Option<usize>,
    vendor_id: u32,
    system_guid: Guid,
    port_guid: Guid,
}

/// ibsim counts on from a `caguid=` for the nodes that follow with none of their own.
#[derive(Clone, Copy, Default)]
struct GuidCounter {
    base: u64,
    next: Guid,
    /// The line that set it, until a node takes the GUID.
    fresh_line: Option<usize>,
}

#[derive(Default)]
struct Reader<'a> {
    draft: Draft,
    ids: HashMap<Id, NodeId>,
    /// Kept until the nodes that they lead to are known.
    ports: Vec<(usize, NodeId, Port<'a>)>,
    current: Option<NodeId>,
    preamble: Preamble,
    device_id: u16,
    counters: [GuidCounter; 3],
    enabled: Enabled,
    awaits_closing_remark: bool,
}

pub fn read(text: &str) -> Result<Draft, Error> {
    let mut reader = Reader { draft: Draft::new(text), ..Reader::default() };
    text::lines(text).try_for_each(|line| reader.line(line))?;
    reader.finish()
}

impl<'a> Reader<'a> {
    fn line(&mut self, line: Line<'a>) -> Result<(), Error> {
        let mut cursor = line.cursor();
        if net_lines::looks_like_port(line) {
            self.port(line)
        } else if cursor.take("#") {
            self.remark(cursor);
            Ok(())
        } else if net_lines::looks_like_header(line) {
            self.header(line)
        } else if let Some(setting) = cursor.one_of(&SETTINGS) {
            self.setting(setting, cursor)
        } else if line.is_open && SETTINGS.iter().any(|(name, _)| name.starts_with(line.text)) {
            Err(line.cut_off())
        } else {
            refuse_ibsim_directive(cursor)
        }
    }

    fn remark(&mut self, mut cursor: Cursor<'_>) {
        if ["Initiated", "from", "node"].iter().all(|word| cursor.keyword(word)) {
            self.draft.initiator = self.draft.initiator.or(cursor.guid().ok());
        } else if cursor.take(OPENING_REMARK) {
            self.awaits_closing_remark = true;
        } else if cursor.take(CLOSING_REMARK) {
            self.awaits_closing_remark = false;
        }
    }

    fn setting(&mut self, setting: Setting, mut cursor: Cursor<'_>) -> Result<(), Error> {
        let line = cursor.line;
        let is_relative = matches!(setting, Setting::Guid(_)) && cursor.take("+");
        if !is_relative && !cursor.take("=") {
            return if line.is_open && cursor.is_at_end() { Err(line.cut_off()) } else { Ok(()) };
        }
        let mut number = |bits: u32| {
            let value = cursor.number().filter(|value| value.leading_zeros() >= u64::BITS - bits);
            let expected = || line.cursor().expected(&format!("a number of up to {bits} bits"));
            // Else a GUID that lacks its 0x would be read up to its first letter.
            value.filter(|_| !cursor.rest().starts_with(char::is_alphanumeric)).ok_or_else(expected)
        };
        match setting {
            Setting::Enable(mask) => return self.enabled.set(mask, &mut cursor),
            Setting::Module => return Err(unsupported(line, "modules")),
            Setting::Vendor => self.preamble.vendor_id = number(24)? as u32,
            Setting::Device => self.device_id = number(16)? as u16,
            Setting::SystemGuid => self.preamble.system_guid = Guid(number(64)?),
            Setting::Guid(kind) => {
                let (value, counter) = (number(64)?, &mut self.counters[kind as usize - 1]);
                let (base, offset) = if is_relative { (counter.base, value) } else { (value, 0) };
                let next = Guid(base.wrapping_add(offset));
                *counter = GuidCounter { base, next, fresh_line: Some(line.number) };
                self.preamble.port_guid = net_lines::guid_in_parentheses(&mut cursor)?;
            }
        }
        self.preamble.last_line = Some(line.number);
        Ok(())
    }

    fn header(&mut self, line: Line<'_>) -> Result<(), Error> {
        let header = net_lines::header(line)?;
        let (id, kind) = (Id::new(header.id), header.kind);
        let preamble = std::mem::take(&mut self.preamble);
        let is_printed = preamble.last_line.is_some() && matches!(id, Id::Guid(_));
        if line.is_open && is_printed && !header.is_full {
            return Err(line.cut_off());
        }
        let is_switch = kind == NodeKind::Switch;
        let node = Node {
            kind,
            guid: self.take_guid(line, &id, kind, header.port_count)?,
            system_guid: preamble.system_guid,
            vendor_id: preamble.vendor_id,
            device_id: self.device_id,
            description: header
                .description
                .map_or_else(|| description(line.number, header.id), Ok)?,
            port_count: header.port_count,
            enhanced_port_0: is_switch && header.enhanced_port_0,
            addresses: match is_switch {
                true => vec![Address { guid: preamble.port_guid, ..header.address }],
                false => vec![NO_ADDRESS; header.port_count.into()],
            },
        };
        let node = match self.ids.get(&id) {
            None => self.draft.add_node(line.number, node)?,
            // A log may hold the same listing twice.
            Some(&known) if *self.draft.node(known) == node => known,
            Some(&known) => {
                let (id, other) = (quote(header.id), self.draft.line_of(known));
                return Err(line.error(format!("{id} is described differently on line {other}")));
            }
        };
        self.ids.insert(id, node);
        self.current = Some(node);
        Ok(())
    }

    fn take_guid(
        &mut self,
        line: Line<'_>,
        id: &Id,
        kind: NodeKind,
        port_count: u8,
    ) -> Result<Guid, Error> {
        let counter = &mut self.counters[kind as usize - 1];
        let guid = match (id, counter.fresh_line.take()) {
            (&Id::Guid(guid), Some(other)) if guid != counter.next => {
                let stated = counter.next;
                let cause = format!("the node's GUID is {guid} here, but {stated} on line {other}");
                return Err(line.error(cause));
            }
            (&Id::Guid(guid), _) => {
                // Counting on from a real GUID would run into another real one.
                counter.next = NO_GUID;
                return Ok(guid);
            }
            (Id::Name(_), _) => counter.next,
        };
        if guid != NO_GUID {
            let port_guids = if kind == NodeKind::Switch { 0 } else { port_count.into() };
            counter.next = Guid(guid.0.wrapping_add(1 + port_guids));
        }
        Ok(guid)
    }

    fn port(&mut self, line: Line<'a>) -> Result<(), Error> {
        let Some(node) = self.current.filter(|_| self.preamble.last_line.is_none()) else {
            return Err(line.error("this port has no Switch, Ca, Hca or Rt line above it"));
        };
        let port = net_lines::port(line, self.draft.node(node).kind, self.enabled)?;
        let follows_full = self.ports.last().is_some_and(|(_, _, previous)| previous.is_full);
        if line.is_open && follows_full && !port.is_full {
            return Err(line.cut_off());
        }
        self.ports.push((line.number, node, port));
        Ok(())
    }

    fn finish(mut self) -> Result<Draft, Error> {
        let last_line = self.draft.last_line;
        if let Some(line) = self.preamble.last_line {
            return Err(Error::at(line, "the file is cut off before the node that this describes"));
        }
        if self.awaits_closing_remark {
            let cause = format!("the file is cut off before its \"# {CLOSING_REMARK}\"");
            return Err(Error::at(last_line, cause));
        }
        let lacks = |guid: &Guid| self.ports.is_empty() && !self.ids.contains_key(&Id::Guid(*guid));
        if let Some(guid) = self.draft.initiator.filter(lacks) {
            let cause = format!("the file is cut off before {guid}, which it was initiated from");
            return Err(Error::at(last_line, cause));
        }
        for (line, node, port) in self.ports {
            let end = End { node, port: port.number };
            if port.far_id.contains('@') {
                return Err(Error::at(
                    line,
                    "ibsim's port aliases are not supported; name the node",
                ));
            }
            let Some(&far_node) = self.ids.get(&Id::new(port.far_id)) else {
                return Err(self.draft.leads_nowhere(line, end, &quote(port.far_id)));
            };
            let far = End { node: far_node, port: port.far_port };
            let Port { address, far_guid, far_lid, rate, .. } = port;
            self.draft.add_plug(Plug { line, end, address, far, far_guid, far_lid, rate })?;
        }
        Ok(self.draft)
    }
}

/// Passing over one of these as noise would give another fabric than ibsim's.
fn refuse_ibsim_directive(mut cursor: Cursor<'_>) -> Result<(), Error> {
    let line = cursor.line;
    if cursor.keyword("include") {
        Err(line.error("ibsim's include is not supported; put that file's text in its place"))
    } else if cursor.keyword("do") && COMMANDS.iter().any(|command| cursor.keyword(command)) {
        Err(unsupported(line, "console commands"))
    } else if cursor.take("@") && cursor.take("[") {
        Err(unsupported(line, "port aliases"))
    } else {
        Ok(())
    }
}

fn unsupported(line: Line<'_>, feature: &str) -> Error {
    line.error(format!(
        "ibsim's {feature} are not supported; load what ibnetdiscover prints under ibsim instead"
    ))
}
