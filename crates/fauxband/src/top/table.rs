//! Lays rows out in columns that fit a width.

use crate::problem::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: usize = 2;
/// So that a column does not jump with each rate.
const NUMBER_WIDTH: usize = 5;
/// Narrower than this, the first column would not tell nodes apart.
const NARROWEST_NAME: usize = 12;
/// The last column is cut, but the others make this much room for it.
const ROOM_FOR_LAST: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
}

pub struct Column {
    title: &'static str,
    align: Align,
    /// It is left out where there is no room, the rightmost first.
    is_optional: bool,
}

impl Column {
    pub const fn new(title: &'static str, align: Align) -> Self {
        Self { title, align, is_optional: false }
    }

    pub const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Heading,
    Notice,
    Alarm,
}

pub struct Row {
    pub cells: Vec<String>,
    /// These two are what rows are sorted by.
    pub traffic: u64,
    pub trouble: u64,
    pub tone: Tone,
}

pub type Line = (Tone, String);

/// At most `width` cells of a terminal.
pub fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 0;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain((width > 0).then_some('~')).collect()
}

/// 0 for a column that is left out.
fn widths(columns: &[Column], rows: &[Vec<String>], room: usize) -> Vec<usize> {
    let widest = |(index, column): (usize, &Column)| {
        let least = if column.align == Align::Right { NUMBER_WIDTH } else { 0 };
        rows.iter().map(|row| row[index].width()).fold(least, usize::max)
    };
    let mut widths: Vec<usize> = columns.iter().enumerate().map(widest).collect();
    let excess = |widths: &[usize]| {
        let (last, others) = widths.split_last().unwrap_or((&0, &[]));
        let others: usize = others.iter().filter(|&&it| it > 0).map(|it| it + GAP).sum();
        (others + ROOM_FOR_LAST.min(*last)).saturating_sub(room)
    };
    for index in (0..columns.len()).rev().filter(|&index| columns[index].is_optional) {
        if excess(&widths) > 0 {
            widths[index] = 0;
        }
    }
    widths[0] = widths[0].saturating_sub(excess(&widths)).max(NARROWEST_NAME.min(widths[0]));
    widths
}

/// The titles, and then the rows.
pub fn lay_out(columns: &[Column], rows: &[&Row], room: usize) -> Vec<Line> {
    let titles = columns.iter().map(|column| column.title.into()).collect();
    let cells = rows.iter().map(|row| row.cells.iter().map(|cell| printable(cell)).collect());
    let cells: Vec<Vec<String>> = std::iter::once(titles).chain(cells).collect();
    let widths = widths(columns, &cells, room);
    let join = |cells: &Vec<String>| {
        let mut line = String::new();
        for ((cell, column), &width) in cells.iter().zip(columns).zip(&widths) {
            let cell = cut(cell, width);
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            line += &match column.align {
                _ if width == 0 => continue,
                Align::Left => format!("{cell}{padding}{:GAP$}", ""),
                Align::Right => format!("{padding}{cell}{:GAP$}", ""),
            };
        }
        cut(line.trim_end(), room)
    };
    let tones = std::iter::once(Tone::Heading).chain(rows.iter().map(|row| row.tone));
    tones.zip(cells.iter().map(join)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLUMNS: &[Column] = &[
        Column::new("NODE", Align::Left),
        Column::new("LID", Align::Right).optional(),
        Column::new("NOTE", Align::Left),
    ];

    fn lines(names: &[&str], room: usize) -> Vec<String> {
        let row = |name: &&str| Row {
            cells: vec![name.to_string(), "7".into(), "note".into()],
            traffic: 0,
            trouble: 0,
            tone: Tone::Plain,
        };
        let rows: Vec<Row> = names.iter().map(row).collect();
        let lines = lay_out(COLUMNS, &rows.iter().collect::<Vec<_>>(), room);
        lines.into_iter().map(|line| line.1).collect()
    }

    #[test]
    fn wide_letters_and_control_codes_keep_the_columns_straight() {
        assert_eq!(
            lines(&["計算機", "a\x1b[2J"], 80),
            ["NODE          LID  NOTE", "計算機          7  note", r"a\u{1b}[2J      7  note"]
        );
    }

    #[test]
    fn optional_columns_go_before_names_are_cut() {
        let name = "a-host-with-a-long-name";
        assert_eq!(lines(&[name], 30)[1], "a-host-with-a-long-name  note");
        assert_eq!(lines(&[name], 20)[1], "a-host-with-a~  note");
    }

    #[test]
    fn no_line_is_wider_than_the_terminal() {
        for room in 0..50 {
            assert!(lines(&["計算機計算機計算機", "b"], room).iter().all(|it| it.width() <= room));
        }
    }
}
