//! The columns that a file declares, from Arrow's `Schema.fbs`.

use super::DAMAGED;
use super::flatbuffer::Table;
use crate::data::rows::{MAX_NESTING, too_deep};
use crate::error::excerpt;

/// Fields may share their children, so a small file could declare any number.
const MOST_FIELDS: usize = 1 << 16;

// The slots of a `Schema`, and of a `Field`.
const ENDIANNESS: usize = 0;
const FIELDS: usize = 1;
const NAME: usize = 0;
const TYPE_TAG: usize = 2;
const TYPE: usize = 3;
const DICTIONARY: usize = 4;
const CHILDREN: usize = 5;
const METADATA: usize = 6;

// The members of the union `Type` that can be read.
const NULL: i64 = 1;
const INT: i64 = 2;
const FLOATING_POINT: i64 = 3;
const BINARY: i64 = 4;
const UTF8: i64 = 5;
const BOOL: i64 = 6;
const DECIMAL: i64 = 7;
const DATE: i64 = 8;
const TIMESTAMP: i64 = 10;
const LIST: i64 = 12;
const STRUCT: i64 = 13;
const FIXED_SIZE_LIST: i64 = 16;
const LARGE_BINARY: i64 = 19;
const LARGE_UTF8: i64 = 20;
const LARGE_LIST: i64 = 21;

pub struct Field {
    pub name: String,
    pub kind: Kind,
    pub children: Vec<Field>,
}

/// Widths are in bytes.
#[derive(Clone, Copy)]
pub enum Kind {
    Null,
    Bool,
    Scalar {
        width: usize,
        meaning: Scalar,
    },
    /// `datasets` stores values of mixed types as text that `is_json`.
    Text {
        offset_width: usize,
        is_json: bool,
    },
    List {
        offset_width: usize,
    },
    FixedList {
        len: usize,
    },
    Struct,
}

#[derive(Clone, Copy)]
pub enum Scalar {
    Signed,
    Unsigned,
    Float,
    Decimal { places: usize },
    Date { ticks_per_day: i128 },
    Timestamp { ticks_per_second: i128 },
}

pub fn read(schema: Table) -> Result<Vec<Field>, String> {
    if schema.number(ENDIANNESS, 2).is_some_and(|endianness| endianness != 0) {
        return Err("it is big-endian".into());
    }
    let mut count = 0;
    schema.tables(FIELDS).map(|table| field(table, 1, &mut count)).collect()
}

fn field(table: Table, depth: usize, count: &mut usize) -> Result<Field, String> {
    *count += 1;
    if depth >= MAX_NESTING {
        return Err(too_deep());
    }
    if *count > MOST_FIELDS {
        return Err(DAMAGED.into());
    }
    let name = table.text(NAME).unwrap_or_default().to_owned();
    let kind = kind(table).ok_or_else(|| {
        format!("`{}` is not text, a number, a date, a list or a record; cast it to one", excerpt(&name))
    })?;
    let children =
        table.tables(CHILDREN).map(|child| field(child, depth + 1, count)).collect::<Result<_, _>>()?;
    Ok(Field { name, kind, children })
}

fn kind(field: Table) -> Option<Kind> {
    let details = field.table(TYPE).filter(|_| field.table(DICTIONARY).is_none())?;
    let number = |slot, width, default| usize::try_from(details.number(slot, width).unwrap_or(default)).ok();
    let scalar = |width, meaning| Kind::Scalar { width, meaning };
    let is_json = field.tables(METADATA).any(|pair| pair.text(1) == Some("arrow.json"));
    Some(match field.number(TYPE_TAG, 1)? {
        NULL => Kind::Null,
        BOOL => Kind::Bool,
        INT => {
            let bits = number(0, 4, 0)?;
            let is_signed = number(1, 1, 0)? != 0;
            scalar(bits / 8, if is_signed { Scalar::Signed } else { Scalar::Unsigned })
        }
        FLOATING_POINT => {
            // Half, single or double.
            let precision = number(0, 2, 0).filter(|precision| (1..=2).contains(precision))?;
            scalar(4 * precision, Scalar::Float)
        }
        DECIMAL => {
            let places = number(1, 4, 0).filter(|&places| places <= i128::MAX.ilog10() as usize)?;
            let bits = number(2, 4, 128).filter(|&bits| bits <= 128)?;
            scalar(bits / 8, Scalar::Decimal { places })
        }
        DATE => {
            let counts_days = number(0, 2, 1)? == 0;
            let ticks_per_day = if counts_days { 1 } else { 86_400_000 };
            scalar(if counts_days { 4 } else { 8 }, Scalar::Date { ticks_per_day })
        }
        TIMESTAMP => {
            let unit = number(0, 2, 0)?;
            let ticks_per_second = *[1, 1_000, 1_000_000, 1_000_000_000].get(unit)?;
            scalar(8, Scalar::Timestamp { ticks_per_second })
        }
        BINARY | UTF8 => Kind::Text { offset_width: 4, is_json },
        LARGE_BINARY | LARGE_UTF8 => Kind::Text { offset_width: 8, is_json },
        LIST => Kind::List { offset_width: 4 },
        LARGE_LIST => Kind::List { offset_width: 8 },
        FIXED_SIZE_LIST => Kind::FixedList { len: number(0, 4, 0)? },
        STRUCT => Kind::Struct,
        _ => return None,
    })
}
