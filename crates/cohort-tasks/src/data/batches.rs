//! Rows on their way to becoming tasks, in batches that threads can share.

use super::Columns;
use super::demonstrations::Read;
use super::remarks::Remark;
use super::rows::Position;
use crate::error::Result;

/// Enough to be worth starting threads for, and few enough to take no memory to speak of.
const BATCH_ROWS: usize = 1 << 14;

pub(super) struct UnreadRow {
    /// The `Task::index` that it will have.
    index: usize,
    position: Position,
    columns: Result<Columns>,
}

pub(super) struct ReadRow {
    pub position: Position,
    pub bytes: usize,
    pub remarks: Vec<Remark>,
    pub outcome: Result<Read>,
}

pub(super) fn batches(
    rows: Vec<(Position, Result<Columns>)>,
    first_index: usize,
) -> impl Iterator<Item = Vec<UnreadRow>> {
    let numbered = rows.into_iter().zip(first_index..);
    let mut rows = numbered.map(|((position, columns), index)| UnreadRow { index, position, columns });
    std::iter::repeat_with(move || Vec::from_iter(rows.by_ref().take(BATCH_ROWS)))
        .take_while(|batch| !batch.is_empty())
}

impl UnreadRow {
    /// `read` is given its index, its columns, and a place for remarks.
    pub fn read(self, read: impl FnOnce(usize, Columns, &mut dyn FnMut(Remark)) -> Result<Read>) -> ReadRow {
        let bytes = self.columns.as_ref().map_or(0, Columns::bytes);
        let mut remarks = Vec::new();
        let outcome = self.columns.and_then(|row| read(self.index, row, &mut |remark| remarks.push(remark)));
        ReadRow { position: self.position, bytes, remarks, outcome }
    }
}
