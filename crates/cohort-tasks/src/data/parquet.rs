//! Parquet, nested columns included.

use std::fs::File;
use std::sync::Once;
use std::{panic, thread};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use super::rows::{MAX_NESTING, MAX_ROW_BYTES, Position, Row, Rows, shortest_float, too_deep, too_large};
use crate::child::explain_spawn_failure;
use crate::error::{Error, Result};

const THREAD: &str = "parquet reader";
const STACK_BYTES: usize = 256 << 20;

/// Reads on a thread of its own, because the library panics on some damaged files, and recurses through a
/// schema before its depth can be checked.
pub(super) fn read(file: File, rows: &mut Rows) -> Result<()> {
    silence_reader_panics();
    let reader = thread::Builder::new().name(THREAD.to_owned()).stack_size(STACK_BYTES);
    thread::scope(|scope| reader.spawn_scoped(scope, || read_rows(file, rows)).map(|thread| thread.join()))
        .map_err(|cause| Error::failure(format!("cannot start a thread: {}", explain_spawn_failure(&cause))))?
        .unwrap_or_else(|_| Err(rows.error(unreadable("it is damaged"))))
}

fn read_rows(file: File, rows: &mut Rows) -> Result<()> {
    let reader = SerializedFileReader::new(file).map_err(|cause| rows.error(describe(cause)))?;
    let metadata = reader.metadata();
    let columns = metadata.file_metadata().schema_descr().columns();
    if columns.iter().any(|column| column.path().parts().len() > MAX_NESTING) {
        return Err(rows.error(too_deep()));
    }
    // Known before anything is decompressed.
    let mut row_sizes =
        metadata.row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1));
    if row_sizes.any(|bytes| bytes > MAX_ROW_BYTES as i64) {
        return Err(rows.error(too_large()));
    }
    for (index, record) in reader.get_row_iter(None).map_err(|cause| rows.error(describe(cause)))?.enumerate()
    {
        let position = Position::Row(index + 1);
        let record = record.map_err(|cause| rows.location(position).error(describe(cause)))?;
        let row: Row = record.into_columns().into_iter().map(|(name, field)| (name, value(field))).collect();
        rows.push(position, row)?;
        if rows.is_full() {
            break;
        }
    }
    Ok(())
}

fn value(field: Field) -> Value {
    match field {
        Field::Str(text) => Value::String(text),
        Field::Float(number) => shortest_float(number),
        // Older writers do not mark their text as text.
        Field::Bytes(ref bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
        other => other.to_json_value(),
    }
}

fn describe(cause: ParquetError) -> String {
    unreadable(cause.to_string().trim_start_matches("Parquet error: "))
}

fn unreadable(cause: &str) -> String {
    format!(
        "cannot read it as Parquet ({cause}); it must be whole, and compressed with snappy, zstd, gzip or nothing"
    )
}

fn silence_reader_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if thread::current().name() != Some(THREAD) {
                report(panic);
            }
        }));
    });
}
