//! The values of one column in one batch of rows.

use std::ops::Range;

use chrono::DateTime;
use serde_json::{Map, Value};

use super::flatbuffer::{signed, size, unsigned};
use super::schema::{Field, Kind, Scalar};
use crate::data::rows::shortest_float;

pub struct Column<'a> {
    field: &'a Field,
    /// A bit for each value, or nothing if none is null.
    validity: &'a [u8],
    offsets: &'a [u8],
    data: &'a [u8],
    children: Vec<Column<'a>>,
}

/// Why a value cannot be read.
pub enum Fault {
    Damaged,
    TooLarge,
}

impl<'a> Column<'a> {
    /// Each field takes its own buffers, and then its children take theirs.
    pub fn all(fields: &'a [Field], buffers: &mut impl Iterator<Item = &'a [u8]>) -> Option<Vec<Self>> {
        fields.iter().map(|field| Self::new(field, buffers)).collect()
    }

    fn new(field: &'a Field, buffers: &mut impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let mut take_if = |has_one: bool| if has_one { buffers.next() } else { Some(&[][..]) };
        let validity = take_if(!matches!(field.kind, Kind::Null))?;
        let offsets = take_if(matches!(field.kind, Kind::Text { .. } | Kind::List { .. }))?;
        let data = take_if(matches!(field.kind, Kind::Bool | Kind::Scalar { .. } | Kind::Text { .. }))?;
        Some(Self { field, validity, offsets, data, children: Self::all(&field.children, buffers)? })
    }

    /// The values of `columns` at `index`, by name. Their bytes come out of the `allowance`.
    pub fn record(
        columns: &[Self],
        index: usize,
        allowance: &mut usize,
    ) -> Result<Map<String, Value>, Fault> {
        let member = |column: &Self| {
            spend(allowance, column.field.name.len())?;
            Ok((column.field.name.clone(), column.value(index, allowance)?))
        };
        columns.iter().map(member).collect()
    }

    fn value(&self, index: usize, allowance: &mut usize) -> Result<Value, Fault> {
        spend(allowance, size_of::<u64>())?;
        if !self.validity.is_empty() && !bit(self.validity, index).ok_or(Fault::Damaged)? {
            return Ok(Value::Null);
        }
        let value = match self.field.kind {
            Kind::Null => Some(Value::Null),
            Kind::Bool => bit(self.data, index).map(Value::from),
            Kind::Scalar { width, meaning } => scalar(self.data, index, width, meaning),
            Kind::Text { offset_width, is_json } => {
                let span = self.span(index, offset_width);
                let bytes = span.and_then(|span| self.data.get(span)).ok_or(Fault::Damaged)?;
                text(bytes, is_json, allowance)?
            }
            Kind::List { offset_width } => return self.items(self.span(index, offset_width), allowance),
            Kind::FixedList { len } => {
                let end = (index + 1).checked_mul(len);
                return self.items(end.map(|end| end - len..end), allowance);
            }
            Kind::Struct => Some(Self::record(&self.children, index, allowance)?.into()),
        };
        value.ok_or(Fault::Damaged)
    }

    fn span(&self, index: usize, offset_width: usize) -> Option<Range<usize>> {
        let at = index.checked_mul(offset_width)?;
        let start = size(self.offsets, at, offset_width)?;
        let end = size(self.offsets, at + offset_width, offset_width)?;
        (start <= end).then_some(start..end)
    }

    fn items(&self, span: Option<Range<usize>>, allowance: &mut usize) -> Result<Value, Fault> {
        let (span, items) = span.zip(self.children.first()).ok_or(Fault::Damaged)?;
        span.map(|index| items.value(index, allowance)).collect()
    }
}

fn spend(allowance: &mut usize, bytes: usize) -> Result<(), Fault> {
    *allowance = allowance.checked_sub(bytes).ok_or(Fault::TooLarge)?;
    Ok(())
}

fn bit(bits: &[u8], index: usize) -> Option<bool> {
    Some(bits.get(index / 8)? >> (index % 8) & 1 == 1)
}

/// Bytes that are no text, such as an image, are null.
fn text(bytes: &[u8], is_json: bool, allowance: &mut usize) -> Result<Option<Value>, Fault> {
    let Ok(text) = str::from_utf8(bytes) else { return Ok(Some(Value::Null)) };
    spend(allowance, text.len())?;
    Ok(if is_json { serde_json::from_str(text).ok() } else { Some(text.into()) })
}

/// Decimals, dates and times are text, as they are in Parquet's rows.
fn scalar(data: &[u8], index: usize, width: usize, meaning: Scalar) -> Option<Value> {
    let at = index.checked_mul(width)?;
    let bits = unsigned(data, at, width)?;
    let number = signed(data, at, width)?;
    Some(match meaning {
        Scalar::Signed => i64::try_from(number).ok()?.into(),
        Scalar::Unsigned => u64::try_from(bits).ok()?.into(),
        Scalar::Float if width == size_of::<f32>() => shortest_float(f32::from_bits(bits as u32)),
        Scalar::Float => f64::from_bits(bits as u64).into(),
        Scalar::Decimal { places } => {
            let digits = format!("{:01$}", number.unsigned_abs(), places + 1);
            let (whole, fraction) = digits.split_at(digits.len() - places);
            let sign = if number < 0 { "-" } else { "" };
            format!("{sign}{whole}.{fraction}").trim_end_matches('.').into()
        }
        Scalar::Date { ticks_per_day } => {
            let seconds = number.div_euclid(ticks_per_day) * 86_400;
            DateTime::from_timestamp(seconds.try_into().ok()?, 0)?.date_naive().to_string().into()
        }
        Scalar::Timestamp { ticks_per_second } => {
            let micros = number * 1_000_000 / ticks_per_second;
            let time = DateTime::from_timestamp_micros(micros.try_into().ok()?)?;
            time.format("%Y-%m-%d %H:%M:%S%.6f %:z").to_string().into()
        }
    })
}
