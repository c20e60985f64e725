//! Finds the nodes in the formats that list ports and give port GUIDs only.

use super::cursor::description;
use super::draft::{Draft, NO_ADDRESS, NO_GUID, Plug};
use super::rate::Rate;
use crate::error::quote;
use crate::names::folded;
use crate::{Address, End, Error, Node, NodeKind};
use fauxband_wire::ib::{Guid, Lid};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// The GUIDs of an adapter's ports are 1 apart, or 8 on Connect-IB.
const MAX_PORT_GUID_STEP: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Side<'a> {
    /// The port's, which a switch's ports share. `iblinkinfo` gives the far one only with `-l`.
    pub guid: Guid,
    pub lid: Option<Lid>,
    pub port: u8,
    pub description: &'a str,
}

pub struct Row<'a> {
    pub line: usize,
    /// `iblinkinfo -l` does not say.
    pub kind: Option<NodeKind>,
    /// The line of the node's heading, in the format that has them.
    pub heading: Option<usize>,
    pub near: Side<'a>,
    pub far: Option<Side<'a>>,
    pub rate: Rate,
}

/// Rows by the GUID and number of their port.
type RowIndex = HashMap<(Guid, u8), usize>;

pub fn assemble(mut draft: Draft, rows: Vec<Row<'_>>) -> Result<Draft, Error> {
    let (rows, by_port) = without_repeats(rows)?;
    let mut ends = vec![End { node: 0, port: 0 }; rows.len()];
    for members in group_by_node(&rows) {
        let line = members.iter().map(|&index| rows[index].line).min().unwrap_or_default();
        let node = draft.add_node(line, node(&rows, &members)?)?;
        for index in members {
            ends[index] = End { node, port: rows[index].near.port };
        }
    }

    let mut signatures = None;
    for (row, &end) in rows.iter().zip(&ends) {
        let Some(far) = row.far else { continue };
        let far_row = match far.guid {
            NO_GUID => signatures.get_or_insert_with(|| Signatures::new(&rows)).find(row, far)?,
            guid => by_port.get(&(guid, far.port)).copied(),
        };
        let Some(far_row) = far_row else {
            let far = format!("port {} of {}", far.port, quote(far.description));
            return Err(draft.leads_nowhere(row.line, end, &far));
        };
        draft.add_plug(Plug {
            line: row.line,
            end,
            address: address(row),
            far: ends[far_row],
            far_guid: far.guid,
            far_lid: far.lid,
            rate: row.rate,
        })?;
    }
    Ok(draft)
}

fn address(row: &Row<'_>) -> Address {
    Address { guid: row.near.guid, lid: row.near.lid, lmc: 0 }
}

/// A log may hold the same listing twice.
fn without_repeats(all: Vec<Row<'_>>) -> Result<(Vec<Row<'_>>, RowIndex), Error> {
    let mut rows: Vec<Row<'_>> = Vec::with_capacity(all.len());
    let mut by_port = RowIndex::with_capacity(all.len());
    for row in all {
        let Side { guid, port, .. } = row.near;
        if guid == NO_GUID {
            return Err(Error::at(row.line, "a GUID of 0 identifies no port"));
        }
        match by_port.entry((guid, port)) {
            Entry::Vacant(entry) => {
                entry.insert(rows.len());
                rows.push(row);
            }
            Entry::Occupied(entry) => {
                let first = &rows[*entry.get()];
                if (first.near, first.far, first.rate) != (row.near, row.far, row.rate) {
                    let other = first.line;
                    let cause =
                        format!("port {port} of {guid} is listed differently on line {other}");
                    return Err(Error::at(row.line, cause));
                }
            }
        }
    }
    Ok((rows, by_port))
}

/// The rows of each node by GUID and port, and the nodes in the order of the file.
fn group_by_node(rows: &[Row<'_>]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..rows.len()).collect();
    order.sort_by_key(|&index| (rows[index].near.guid, rows[index].near.port));
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut by_heading = HashMap::new();
    let mut previous_alone: Option<&Row<'_>> = None;
    for sharing in order.chunk_by(|&a, &b| rows[a].near.guid == rows[b].near.guid) {
        let row = &rows[sharing[0]];
        let is_alone = sharing.len() == 1 && row.kind != Some(NodeKind::Switch);
        let group = match (row.heading, previous_alone) {
            _ if !is_alone => groups.len(),
            (Some(heading), _) => *by_heading.entry(heading).or_insert(groups.len()),
            (None, Some(previous)) if is_next_port(previous, row) => groups.len() - 1,
            (None, _) => groups.len(),
        };
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].extend(sharing);
        previous_alone = Some(row).filter(|row| is_alone && row.heading.is_none());
    }
    groups.sort_by_cached_key(|members| members.iter().copied().min());
    groups
}

fn is_next_port(previous: &Row<'_>, row: &Row<'_>) -> bool {
    previous.kind == row.kind
        && previous.near.port < row.near.port
        && row.near.guid.0 - previous.near.guid.0 <= MAX_PORT_GUID_STEP
        && folded(previous.near.description) == folded(row.near.description)
}

fn node(rows: &[Row<'_>], members: &[usize]) -> Result<Node, Error> {
    let first = &rows[members[0]];
    let description = description(first.line, first.near.description)?;
    let members = || members.iter().map(|&index| &rows[index]);
    let shares_guid = members().skip(1).any(|row| row.near.guid == first.near.guid);
    let kind = first.kind.unwrap_or(if shares_guid { NodeKind::Switch } else { NodeKind::Adapter });
    let is_switch = kind == NodeKind::Switch;
    for row in members() {
        let (own, others) = (row.near.description, first.near.description);
        let differs = if row.kind != first.kind {
            "kind"
        } else if own != others && folded(own) != folded(others) {
            "description"
        } else if is_switch && row.near.lid != first.near.lid {
            "LID"
        } else {
            continue;
        };
        let (guid, other) = (row.near.guid, first.line);
        return Err(Error::at(row.line, format!("{guid} has another {differs} on line {other}")));
    }
    let port_count = members().map(|row| row.near.port).max().unwrap_or_default();
    Ok(Node {
        kind,
        guid: first.near.guid,
        system_guid: NO_GUID,
        vendor_id: 0,
        device_id: 0,
        description,
        port_count,
        enhanced_port_0: is_switch,
        addresses: if is_switch {
            vec![address(first)]
        } else {
            vec![NO_ADDRESS; port_count.into()]
        },
    })
}

/// All that plain `iblinkinfo` says of a far end.
type Signature = (Option<Lid>, u8, String);

fn signature(side: Side<'_>) -> Signature {
    (side.lid, side.port, folded(side.description))
}

/// Finds far ends without their GUIDs, even among ports with no LID and a factory description.
struct Signatures {
    by_both_ends: HashMap<(Signature, Signature), Vec<usize>>,
    by_lid: HashMap<(Lid, u8), usize>,
    lines: Vec<usize>,
}

impl Signatures {
    fn new(rows: &[Row<'_>]) -> Self {
        let mut by_both_ends: HashMap<_, Vec<_>> = HashMap::new();
        let mut by_lid = HashMap::new();
        for (index, row) in rows.iter().enumerate() {
            if let Some(far) = row.far {
                by_both_ends.entry((signature(row.near), signature(far))).or_default().push(index);
            }
            by_lid.extend(row.near.lid.map(|lid| ((lid, row.near.port), index)));
        }
        Self { by_both_ends, by_lid, lines: rows.iter().map(|row| row.line).collect() }
    }

    fn find(&self, row: &Row<'_>, far: Side<'_>) -> Result<Option<usize>, Error> {
        let mirrored = self.by_both_ends.get(&(signature(far), signature(row.near)));
        let is_other = |index: &&usize| self.lines[**index] != row.line;
        let mut candidates = mirrored.into_iter().flatten().filter(is_other);
        match (candidates.next(), candidates.next()) {
            (Some(&only), None) => Ok(Some(only)),
            (Some(&one), Some(&another)) => Err(Error::at(
                row.line,
                format!(
                    "the far end could be line {} or line {}, which have the same description and \
                     LID; iblinkinfo -l and ibnetdiscover tell them apart",
                    self.lines[one], self.lines[another]
                ),
            )),
            // If this finds the port, the draft will say how the two lines disagree.
            (None, _) => Ok(far.lid.and_then(|lid| self.by_lid.get(&(lid, far.port)).copied())),
        }
    }
}
