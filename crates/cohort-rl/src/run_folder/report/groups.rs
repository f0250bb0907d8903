//! Whole groups from all along `rollouts.jsonl`. The work is the same however long the file is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Places in the file, evenly spaced, at each of which one group is taken.
const PLACES: u64 = 48;
/// Of the text of a group's prompts and replies. Later episodes are left out.
const GROUP_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct Line {
    step: usize,
    task: usize,
    sample: usize,
    turn: usize,
    role: String,
    #[serde(default)]
    context: String,
    text: String,
    finish: String,
    reward: Option<f64>,
    advantage: f64,
    kept: bool,
    #[serde(default)]
    invalid: bool,
}

pub fn sample(path: &Path) -> io::Result<Vec<Vec<Line>>> {
    let mut file = BufReader::new(File::open(path)?);
    let length = file.get_ref().metadata()?.len();
    let mut groups = Vec::<Vec<Line>>::new();
    for place in 0..PLACES {
        file.seek(SeekFrom::Start(length * place / PLACES))?;
        let lines = (&mut file).split(b'\n').map_while(Result::ok);
        let group =
            first_whole_group(lines.filter_map(|line| serde_json::from_slice(&line).ok()), place == 0);
        if group.first().is_some_and(|first| groups.last().is_none_or(|last| key(&last[0]) != key(first))) {
            groups.push(group);
        }
    }
    Ok(groups)
}

fn first_whole_group(lines: impl Iterator<Item = Line>, is_at_start: bool) -> Vec<Line> {
    let mut lines = lines.peekable();
    let partial = lines.peek().map(key).filter(|_| !is_at_start);
    while lines.next_if(|line| Some(key(line)) == partial).is_some() {}
    let wanted = lines.peek().map(key);
    let mut bytes = 0;
    let belongs = |line: &Line| {
        let has_room = bytes < GROUP_BYTES || line.turn > 0;
        bytes += line.context.len() + line.text.len();
        Some(key(line)) == wanted && has_room
    };
    lines.take_while(belongs).collect()
}

fn key(line: &Line) -> (usize, usize) {
    (line.step, line.task)
}
