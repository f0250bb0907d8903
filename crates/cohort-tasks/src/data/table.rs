//! CSV and TSV, as spreadsheets save them.

use std::io::{BufRead, Read};

use csv::ByteRecord;
use serde_json::Value;

use super::records::{Dialect, Record, Records};
use super::remarks::Remark;
use super::rows::{MAX_COLUMNS, NOT_UTF8, Rows, too_many_columns};
use crate::episode::same_name;
use crate::error::{Result, excerpt};

/// How far from the top the header may be.
const HEADER_BYTES: u64 = 64 << 10;
const HEADER_RECORDS: usize = 20;

pub(super) fn read(mut text: impl BufRead, usual_delimiter: u8, rows: &mut Rows) -> Result<()> {
    let mut top = Vec::new();
    text.by_ref().take(HEADER_BYTES).read_to_end(&mut top).map_err(|cause| rows.error(cause))?;
    let Some((delimiter, titles)) = find_header(&top, usual_delimiter, &rows.expected) else { return Ok(()) };
    rows.decimal_commas = delimiter == b';';

    let mut records = Records::new(top.as_slice().chain(text), Dialect::new(delimiter, &top));
    for _ in 0..titles {
        records.next(rows)?;
    }
    let Some(first) = records.next(rows)? else { return Ok(()) };
    let header = trimmed(&first.cells).ok_or_else(|| rows.location(first.position).error(NOT_UTF8))?;
    let names = column_names(&header).map_err(|cause| rows.location(first.position).error(cause))?;
    // A completion goes on from its prompt, so the white space between them is part of the text.
    let place_of = |name| names.iter().position(|column| same_name(column, name));
    let verbatim = place_of("prompt").zip(place_of("completion")).filter(|_| rows.are_examples);
    // A delimiter in the text pushes an empty last cell past the header. Some programs end every row with one.
    let mut overhanging = Vec::new();
    while !rows.is_full()
        && let Some(Record { position, cells: record, remark }) = records.next(rows)?
    {
        let location = rows.location(position);
        let is_short = record.len() < names.len();
        // There is no telling where such a row ends, so what follows cannot be trusted.
        if is_short && remark == Some(Remark::StrayQuote) {
            return Err(location.error(
                "a double quote opens a cell and is never closed at a cell's end; enclose the cell in double \
                 quotes, and write each one inside it twice",
            ));
        }
        let Some(mut cells) = trimmed(&record) else {
            rows.push_broken(position, NOT_UTF8)?;
            continue;
        };
        if cells.len() > names.len() {
            let cause = format!(
                "the row has {} cells and the header {}; put text that holds {:?} in double quotes",
                cells.len(),
                names.len(),
                char::from(delimiter)
            );
            rows.push_broken(position, cause)?;
        // Files joined end to end repeat their header.
        } else if cells != header && !cells.is_empty() {
            if let Some(remark) = remark.or(is_short.then_some(Remark::Ragged)) {
                rows.remarks.add(remark, &location);
            }
            if record.len() > first.cells.len() && cells.len() == names.len() {
                overhanging.push(location);
            }
            for place in verbatim.into_iter().flat_map(|(prompt, completion)| [prompt, completion]) {
                if let Some(cell) = cells.get_mut(place) {
                    *cell = String::from_utf8_lossy(&record[place]).into_owned();
                }
            }
            let values = cells.into_iter().chain(std::iter::repeat(String::new())).map(cell_value);
            rows.push(position, names.iter().cloned().zip(values).collect())?;
        }
    }
    if 2 * overhanging.len() <= rows.len() {
        overhanging.iter().for_each(|location| rows.remarks.add(Remark::Ragged, location));
    }
    Ok(())
}

/// The delimiter, and how many records lie above the header. The header is the first record that names the
/// most expected columns; failing that, the first with several cells that is as wide as the next.
fn find_header(top: &[u8], usual_delimiter: u8, expected: &[String]) -> Option<(u8, usize)> {
    let mut candidates = Vec::new();
    for delimiter in *b",;\t|" {
        let records: Vec<_> = Dialect::new(delimiter, top)
            .parser(top)
            .into_byte_records()
            .flatten()
            .take(HEADER_RECORDS)
            .collect();
        for (index, record) in records.iter().enumerate() {
            let cells: Vec<_> = record.iter().map(String::from_utf8_lossy).collect();
            let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
            let named = expected.iter().filter(|name| cells.iter().any(|cell| same_name(cell, name))).count();
            let regular = filled > 1 && records.get(index + 1).is_none_or(|next| next.len() == record.len());
            // Below a header and a row of data, a cell such as `question` is data.
            let as_wide =
                |above: &&ByteRecord| above.iter().filter(|cell| !cell.is_empty()).count() >= filled.max(2);
            if filled > 0 && records[..index].iter().filter(as_wide).count() < 2 {
                let merit = (named, regular, std::cmp::Reverse(index), filled, delimiter == usual_delimiter);
                candidates.push((merit, (delimiter, index)));
            }
        }
    }
    candidates.into_iter().max().map(|(_, header)| header)
}

/// The cells without white space around them, and without the empty ones at the end. `None` unless they are UTF-8.
fn trimmed(record: &ByteRecord) -> Option<Vec<String>> {
    let cell = |bytes| str::from_utf8(bytes).ok().map(|text| text.trim().to_owned());
    let mut cells: Vec<_> = record.iter().map(cell).collect::<Option<_>>()?;
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    Some(cells)
}

fn column_names(header: &[String]) -> std::result::Result<Vec<String>, String> {
    if header.len() > MAX_COLUMNS {
        return Err(too_many_columns());
    }
    let mut names: Vec<String> = Vec::new();
    for (index, cell) in header.iter().enumerate() {
        if names.iter().any(|name| same_name(name, cell)) {
            return Err(format!("two columns are named `{}`; rename one", excerpt(cell)));
        }
        names.push(if cell.is_empty() { format!("column_{}", index + 1) } else { cell.clone() });
    }
    Ok(names)
}

/// Cells are text, so that `007` stays `007`, except for JSON lists of messages or of choices.
fn cell_value(cell: String) -> Value {
    let is_list = cell.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '"']));
    is_list.then(|| serde_json::from_str(&cell).ok()).flatten().unwrap_or(Value::String(cell))
}
