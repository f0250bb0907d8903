//! TensorBoard's event file: `Event` messages of its `event.proto`, each framed as a TFRecord.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use prost::encoding::{bytes, double, float, string, uint64};

pub struct EventFile(File);

impl EventFile {
    pub fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let mut file = Self(File::create(folder.join("events.out.tfevents.cohort"))?);
        file.append(|event| string::encode(3, &"brain.Event:2".to_owned(), event))?;
        Ok(file)
    }

    pub fn write(&mut self, step: u64, figures: &[(String, f64)]) -> io::Result<()> {
        let mut summary = Vec::new();
        for (tag, figure) in figures {
            let mut value = Vec::new();
            string::encode(1, tag, &mut value);
            float::encode(2, &(*figure as f32), &mut value);
            bytes::encode(1, &value, &mut summary);
        }
        self.append(|event| {
            uint64::encode(2, &step, event);
            bytes::encode(5, &summary, event);
        })
    }

    /// `fill` adds the fields after the event's time.
    fn append(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let mut event = Vec::new();
        double::encode(1, &UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(), &mut event);
        fill(&mut event);
        let length = (event.len() as u64).to_le_bytes();
        self.0.write_all(&[&length[..], &masked_checksum(&length), &event, &masked_checksum(&event)].concat())
    }
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
