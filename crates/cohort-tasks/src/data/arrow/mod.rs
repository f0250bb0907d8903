//! Arrow's IPC streams, as `datasets` saves them: a message with the schema, and then one for each batch of rows.
//!
//! Only a plain part of the format occurs there. Reading it here spares every build the `arrow` crates.

mod column;
mod flatbuffer;
mod schema;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use self::column::{Column, Fault};
use self::flatbuffer::{Table, size};
use self::schema::Field;
use super::rows::{MAX_ROW_BYTES, Position, Rows, too_large};
use crate::error::{Error, Result};

const DAMAGED: &str = "it is damaged, or cut short";
/// The file format has this before a stream.
const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
/// Comes before the length of a message's description.
const CONTINUATION: [u8; 4] = [0xff; 4];

// The slots of a `Message`, and of a `RecordBatch`.
const HEADER_TAG: usize = 1;
const HEADER: usize = 2;
const BODY_LENGTH: usize = 3;
const ROW_COUNT: usize = 0;
const BUFFERS: usize = 2;
const COMPRESSION: usize = 3;

// The members of the union `MessageHeader`.
const SCHEMA: i64 = 1;
const RECORD_BATCH: i64 = 3;

struct Message {
    description: Vec<u8>,
    body: Vec<u8>,
}

pub(super) fn read(file: File, rows: &mut Rows) -> Result<()> {
    let mut stream = BufReader::new(file);
    if stream.fill_buf().is_ok_and(|start| start.starts_with(FILE_MAGIC)) {
        stream.consume(FILE_MAGIC.len());
    }
    let first = Message::read(&mut stream).map_err(|cause| unreadable(rows, &cause))?;
    let schema =
        first.as_ref().and_then(|first| first.header(SCHEMA)).ok_or_else(|| unreadable(rows, DAMAGED))?;
    let fields = schema::read(schema).map_err(|cause| unreadable(rows, &cause))?;
    let mut rows_before = 0;
    while !rows.is_full()
        && let Some(message) = Message::read(&mut stream).map_err(|cause| unreadable(rows, &cause))?
    {
        rows_before += read_batch(&message, &fields, rows_before, rows)?;
    }
    Ok(())
}

/// Returns how many rows it has.
fn read_batch(message: &Message, fields: &[Field], rows_before: usize, rows: &mut Rows) -> Result<usize> {
    let batch = message.header(RECORD_BATCH).ok_or_else(|| unreadable(rows, DAMAGED))?;
    if batch.table(COMPRESSION).is_some() {
        return Err(unreadable(rows, "it is compressed; save it without compression"));
    }
    let columns =
        buffers(batch, &message.body).and_then(|buffers| Column::all(fields, &mut buffers.into_iter()));
    let count = usize::try_from(batch.number(ROW_COUNT, 8).unwrap_or(0)).ok();
    let (columns, count) = columns.zip(count).ok_or_else(|| unreadable(rows, DAMAGED))?;
    // A row that has any value takes a bit at least.
    let count = count.min(8 * message.body.len());
    for index in 0..count {
        let position = Position::Row(rows_before + index + 1);
        let mut allowance = MAX_ROW_BYTES;
        match Column::record(&columns, index, &mut allowance) {
            Ok(row) => rows.push(position, row)?,
            Err(Fault::TooLarge) => rows.push_broken(position, too_large())?,
            Err(Fault::Damaged) => return Err(unreadable(rows, DAMAGED)),
        }
        if rows.is_full() {
            break;
        }
    }
    Ok(count)
}

/// Each is described by its offset in `body` and its length.
fn buffers<'a>(batch: Table, body: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let buffer = |place: &[u8]| body.get(size(place, 0, 8)?..)?.get(..size(place, 8, 8)?);
    batch.vector(BUFFERS, 16).unwrap_or_default().chunks(16).map(buffer).collect()
}

impl Message {
    /// `None` at the marker that ends the stream. Without it, a file cut between two batches would pass.
    fn read(stream: &mut impl Read) -> std::result::Result<Option<Self>, String> {
        let prefix = take(stream, 8)?;
        let length = size(&prefix, 4, 4).filter(|_| prefix.starts_with(&CONTINUATION)).ok_or(DAMAGED)?;
        if length == 0 {
            return Ok(None);
        }
        let description = take(stream, length)?;
        let body_length = Table::root(&description).ok_or(DAMAGED)?.number(BODY_LENGTH, 8).unwrap_or(0);
        let body = take(stream, body_length.try_into().map_err(|_| DAMAGED)?)?;
        Ok(Some(Self { description, body }))
    }

    fn header(&self, tag: i64) -> Option<Table<'_>> {
        Table::root(&self.description).filter(|root| root.number(HEADER_TAG, 1) == Some(tag))?.table(HEADER)
    }
}

/// Allocates only as much as the stream really has.
fn take(stream: &mut impl Read, length: usize) -> std::result::Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    stream.take(length as u64).read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
    if bytes.len() == length { Ok(bytes) } else { Err(DAMAGED.into()) }
}

fn unreadable(rows: &Rows, cause: &str) -> Error {
    rows.error(format!("cannot read it as Arrow: {cause}"))
}
