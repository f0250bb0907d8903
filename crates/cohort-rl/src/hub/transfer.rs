//! One file's content, from the hub to the disk, however often the connection breaks.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Response, StatusCode, Url};

use super::fault::{Fault, Patience};
use super::http::{Http, LINKED_ETAG, header};
use crate::support::console::tell;

/// Smaller files arrive too quickly to be worth a word.
const LARGE_BYTES: u64 = 1_000_000;

pub struct Transfer<'a> {
    pub http: &'a Http<'a>,
    pub url: Url,
    pub size: u64,
    /// What the user knows the file as.
    pub title: String,
}

impl Transfer<'_> {
    /// The hub's name for the content, which is also its name in the cache.
    pub fn etag(&self) -> Result<String, Fault> {
        let response = Patience::FULL.retry(self.http.hub, || self.http.head(&self.url))?;
        let etag = header(&response, LINKED_ETAG).or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if etag.contains('/') || etag.trim_matches('.').is_empty() {
            return Err(Fault::Reply(format!("it sent no usable ETag for {}", self.title)));
        }
        Ok(etag.to_owned())
    }

    /// Makes `draft` the whole file. What it holds already, from an interrupted download, is kept.
    pub fn complete(&self, draft: &Path) -> Result<(), Fault> {
        let mut file = File::options().write(true).create(true).truncate(false).open(draft)?;
        let bar = self.bar();
        let mut failures = 0;
        loop {
            let before = file.metadata()?.len();
            let outcome = self.extend(&mut file, &bar);
            if file.metadata()?.len() > before {
                failures = 0;
            }
            match outcome {
                Ok(()) => return Ok(()),
                Err(damaged @ Fault::Reply(_)) => {
                    fs::remove_file(draft)?;
                    return Err(damaged);
                }
                Err(fault) => Patience::FULL.wait(self.http.hub, fault, failures)?,
            }
            failures += 1;
        }
    }

    /// Bytes are written at their own place and not appended, so that a second writer does no harm where a
    /// file system has no locks.
    fn extend(&self, file: &mut File, bar: &ProgressBar) -> Result<(), Fault> {
        let damaged = || Fault::Reply(format!("it sent a damaged {}", self.title));
        let held = file.metadata()?.len();
        if held >= self.size {
            return if held == self.size { Ok(()) } else { Err(damaged()) };
        }
        let mut response = self.http.get(&self.url, held)?;
        let mut position = first_byte(&response).filter(|&first| first <= held).ok_or_else(damaged)?;
        // A proxy's error page, say.
        if response.content_length().is_some_and(|length| position + length != self.size) {
            return Err(damaged());
        }
        file.seek(SeekFrom::Start(position))?;
        while let Some(chunk) = self.http.chunk(&mut response)? {
            position += chunk.as_ref().len() as u64;
            if position > self.size {
                return Err(damaged());
            }
            file.write_all(chunk.as_ref())?;
            bar.set_position(position);
        }
        if position == self.size { Ok(()) } else { Err(damaged()) }
    }

    /// A line for a large file, and on a terminal a bar below it.
    fn bar(&self) -> ProgressBar {
        if self.size < LARGE_BYTES {
            return ProgressBar::hidden();
        }
        tell(format!("Downloading {} ({})", self.title, DecimalBytes(self.size)));
        let template = "{wide_bar} {decimal_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        ProgressBar::new(self.size).with_style(style).with_finish(ProgressFinish::AndClear)
    }
}

/// Where in the file an answer's content begins.
fn first_byte(response: &Response) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
