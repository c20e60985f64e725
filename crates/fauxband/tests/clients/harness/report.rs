//! Reads what the tools print: fields as `Name:....value`, `name....value` or `name: value`.

use std::collections::BTreeMap;

pub type Record = BTreeMap<String, String>;

fn name_and_value(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_at(line.find([':', '.'])?);
    let value = value.strip_prefix(':').unwrap_or(value);
    Some((name.trim(), value.trim_start_matches('.').trim()))
}

/// The value of every field called `name`.
pub fn values<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let fields = text.lines().filter_map(name_and_value);
    fields.filter(|field| field.0 == name).map(|field| field.1).collect()
}

/// The first field called `name`.
#[track_caller]
pub fn value<'a>(text: &'a str, name: &str) -> &'a str {
    values(text, name).first().unwrap_or_else(|| panic!("no {name:?} in:\n{text}"))
}

#[track_caller]
pub fn number(text: &str, name: &str) -> u64 {
    parse_number(value(text, name))
}

/// Decimal, or hexadecimal after `0x`.
#[track_caller]
pub fn parse_number(text: &str) -> u64 {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    u64::from_str_radix(digits, radix).unwrap_or_else(|error| panic!("{text:?}: {error}"))
}

/// `expected` is as in `"Lid=4, LinkState=Active"`.
#[track_caller]
pub fn assert_fields(text: &str, expected: &str) {
    for field in expected.split(", ") {
        let (name, expected) = field.split_once('=').expect("NAME=VALUE");
        assert_eq!(value(text, name.trim()), expected, "{name} in:\n{text}");
    }
}

/// Each run of blanks counts as one space.
#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(squeezed.contains(part), "no {part:?} in:\n{text}");
}

/// Of `saquery`, which indents all but a record's first line. Other lines are names with no value.
pub fn records(text: &str) -> Vec<Record> {
    let mut records = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        if !line.starts_with(char::is_whitespace) {
            records.push(Record::new());
        } else if let Some(record) = records.last_mut() {
            let (name, value) = name_and_value(line).unwrap_or((line.trim(), ""));
            record.insert(name.into(), value.into());
        }
    }
    records
}

/// The text between the first `open` and the next `close`.
#[track_caller]
pub fn between<'a>(text: &'a str, open: &str, close: &str) -> &'a str {
    let inside = text.split_once(open).and_then(|(_, rest)| rest.split_once(close));
    inside.unwrap_or_else(|| panic!("no {open}…{close} in {text:?}")).0
}
