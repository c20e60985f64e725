//! The output of `ibnetdiscover -p`: a line for each port.
//!
//! ```text
//! SW  1  3 0x0000000000000100 4x EDR - CA  2  1 0x0000000000000201 ( 'edge' - 'alpha HCA-1' )
//! SW  1  2 0x0000000000000100 4x SDR                                 'edge'
//! ```

use super::cursor::Cursor;
use super::draft::Draft;
use super::rate::{Rate, speed_named};
use super::rows::{self, Row, Side};
use super::text::{self, Line};
use crate::{Error, NodeKind};

const KINDS: [(&str, NodeKind); 3] =
    [("SW", NodeKind::Switch), ("CA", NodeKind::Adapter), ("RT", NodeKind::Router)];

pub fn is_row(line: Line<'_>) -> bool {
    let mut cursor = line.cursor();
    cursor.one_of(&KINDS).is_some()
        && cursor.decimal().is_some()
        && cursor.decimal().is_some()
        && cursor.is_at_hex()
}

/// Also one that is damaged or cut short, but not the prompt of a machine called `sw1`.
fn looks_like_row(line: Line<'_>) -> bool {
    let mut cursor = line.cursor();
    if cursor.one_of(&KINDS).is_none() {
        return false;
    }
    cursor.decimal();
    cursor.decimal().is_some() || (line.is_open && cursor.is_at_end())
}

pub fn read(text: &str) -> Result<Draft, Error> {
    let lines = text::lines(text).filter(|&line| looks_like_row(line));
    rows::assemble(Draft::new(text), lines.map(row).collect::<Result<_, _>>()?)
}

fn row(line: Line<'_>) -> Result<Row<'_>, Error> {
    let mut cursor = line.cursor();
    let (kind, mut near) = side(&mut cursor)?;
    let width = cursor.width()?;
    if width.is_none() && !cursor.take("??") {
        return Err(cursor.expected("a width"));
    }
    let speed = cursor.take_while(|character| character.is_alphanumeric() || character == '?');
    let (far, rate) = if cursor.take("-") {
        let (_, mut far) = side(&mut cursor)?;
        cursor.require("(")?;
        let both = cursor.quoted_description('\'')?;
        (near.description, far.description) =
            split_descriptions(both).ok_or_else(|| cursor.expected("two descriptions"))?;
        cursor.require(")")?;
        (Some(far), Rate::exactly(width, speed_named(line, speed)?))
    } else {
        near.description = cursor.quoted_description('\'')?;
        (None, Rate::default())
    };
    Ok(Row { line: line.number, kind: Some(kind), heading: None, near, far, rate })
}

fn side<'a>(cursor: &mut Cursor<'a>) -> Result<(NodeKind, Side<'a>), Error> {
    let kind = cursor.one_of(&KINDS).ok_or_else(|| cursor.expected("SW, CA or RT"))?;
    let (lid, port, guid) = (cursor.lid()?, cursor.port()?, cursor.guid()?);
    Ok((kind, Side { guid, lid, port, description: "" }))
}

/// At the `' - '` between them.
fn split_descriptions(both: &str) -> Option<(&str, &str)> {
    both.match_indices('\'').find_map(|(index, _)| {
        let far = both[index + 1..].trim_start().strip_prefix('-')?.trim_start();
        Some((&both[..index], far.strip_prefix('\'')?))
    })
}
