//! Writes one rank's share of the optimiser's state into a checkpoint, and takes its checksums on the way.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use cohort_engine::{STATE_FILES, StateLayout, StatePiece};
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

pub struct StateWriter {
    layout: StateLayout,
    files: BTreeMap<&'static str, File>,
}

/// The checksums of one rank's stretch of each file.
#[derive(Default, Serialize, Deserialize)]
pub struct Share(BTreeMap<String, Stretch>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Stretch {
    checksum: u32,
    bytes: u64,
}

/// Makes the files at their full length, for all ranks to write into.
pub fn create_files(folder: &Path, layout: &StateLayout) -> io::Result<()> {
    STATE_FILES.iter().try_for_each(|name| {
        let mut file = File::create_new(folder.join(name))?;
        file.write_all(&layout.header)?;
        file.set_len(layout.file_bytes())
    })
}

/// The checksum of each whole file, from the `shares` of all ranks in their order.
pub fn checksums(layout: &StateLayout, shares: &[Share]) -> BTreeMap<String, u32> {
    let of_file = |name: &str| {
        let mut whole = Hasher::new();
        whole.update(&layout.header);
        for stretch in shares.iter().filter_map(|share| share.0.get(name)) {
            whole.combine(&Hasher::new_with_initial_len(stretch.checksum, stretch.bytes));
        }
        (name.to_owned(), whole.finalize())
    };
    STATE_FILES.map(of_file).into()
}

impl StateWriter {
    /// The files are never read, so a network file system sends back only the bytes that this rank has written.
    pub fn open(folder: &Path, layout: StateLayout) -> io::Result<Self> {
        let open = |name| Ok((name, File::options().write(true).open(folder.join(name))?));
        Ok(Self { layout, files: STATE_FILES.into_iter().map(open).collect::<io::Result<_>>()? })
    }

    /// Each file's `pieces` must follow each other. They are on the disk when this returns.
    pub fn write(self, pieces: impl IntoIterator<Item = StatePiece>) -> io::Result<Share> {
        let mut share = Share::default();
        for piece in pieces {
            self.files[piece.file].write_all_at(piece.bytes(), self.layout.offset_of(piece.first))?;
            let stretch = share.0.entry(piece.file.to_owned()).or_default();
            let mut hasher = Hasher::new_with_initial(stretch.checksum);
            hasher.update(piece.bytes());
            *stretch =
                Stretch { checksum: hasher.finalize(), bytes: stretch.bytes + piece.bytes().len() as u64 };
        }
        self.files.values().try_for_each(File::sync_all)?;
        Ok(share)
    }
}
