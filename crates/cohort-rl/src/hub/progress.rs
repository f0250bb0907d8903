//! Shows a download on standard error: a line for each large file, and on a terminal a bar below it.

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::console::tell;

/// Smaller files arrive too quickly to be worth a word.
const LARGE_BYTES: u64 = 1_000_000;

pub struct Bar(ProgressBar);

impl Bar {
    pub fn start(id: &str, name: &str, size: u64) -> Self {
        if size < LARGE_BYTES {
            return Self(ProgressBar::hidden());
        }
        tell(format!("Downloading {name} of {id} ({})", DecimalBytes(size)));
        let template = "{wide_bar} {decimal_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self(ProgressBar::new(size).with_style(style).with_finish(ProgressFinish::AndClear))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
            DownloadEvent::Start { .. } => {}
        }
    }
}
