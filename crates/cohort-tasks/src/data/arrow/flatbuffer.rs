//! Tables of FlatBuffers, in which Arrow describes its messages. Whatever lies out of bounds reads as `None`.

/// The little-endian number of `width` bytes at `at`.
pub fn unsigned(bytes: &[u8], at: usize, width: usize) -> Option<u128> {
    let mut number = [0; size_of::<u128>()];
    number.get_mut(..width)?.copy_from_slice(bytes.get(at..at.checked_add(width)?)?);
    Some(u128::from_le_bytes(number))
}

pub fn signed(bytes: &[u8], at: usize, width: usize) -> Option<i128> {
    let spare_bits = 8 * size_of::<i128>().checked_sub(width)? as u32;
    Some(unsigned(bytes, at, width)?.checked_shl(spare_bits)?.cast_signed() >> spare_bits)
}

/// A length or an offset, which is never negative.
pub fn size(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    signed(bytes, at, width)?.try_into().ok()
}

/// Its fields are known by their slots: their positions in its definition.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    bytes: &'a [u8],
    start: usize,
}

impl<'a> Table<'a> {
    pub fn root(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { bytes, start: follow(bytes, 0)? })
    }

    /// A number that has its default value is not stored.
    pub fn number(self, slot: usize, width: usize) -> Option<i64> {
        signed(self.bytes, self.field(slot)?, width)?.try_into().ok()
    }

    pub fn table(self, slot: usize) -> Option<Self> {
        Some(Self { start: follow(self.bytes, self.field(slot)?)?, ..self })
    }

    pub fn text(self, slot: usize) -> Option<&'a str> {
        str::from_utf8(self.vector(slot, 1)?).ok()
    }

    /// The bytes of a vector whose items have this `width`.
    pub fn vector(self, slot: usize, width: usize) -> Option<&'a [u8]> {
        let (first, count) = self.items(slot)?;
        self.bytes.get(first..)?.get(..count.checked_mul(width)?)
    }

    /// The tables of a vector, as far as they are in bounds.
    pub fn tables(self, slot: usize) -> impl Iterator<Item = Self> {
        let (first, count) = self.items(slot).unwrap_or_default();
        (0..count)
            .map_while(move |index| Some(Self { start: follow(self.bytes, first + 4 * index)?, ..self }))
    }

    /// Where a vector's items begin, and how many they are.
    fn items(self, slot: usize) -> Option<(usize, usize)> {
        let start = follow(self.bytes, self.field(slot)?)?;
        Some((start + 4, size(self.bytes, start, 4)?))
    }

    /// A table points back to its layout: two sizes, and then the offset of each field, or 0.
    fn field(self, slot: usize) -> Option<usize> {
        let layout = usize::try_from(self.start as i128 - signed(self.bytes, self.start, 4)?).ok()?;
        let layout = self.bytes.get(layout..)?.get(..unsigned(self.bytes, layout, 2)? as usize)?;
        let offset = unsigned(layout, 4 + 2 * slot, 2)? as usize;
        (offset != 0).then_some(self.start + offset)
    }
}

fn follow(bytes: &[u8], at: usize) -> Option<usize> {
    at.checked_add(size(bytes, at, 4)?)
}
