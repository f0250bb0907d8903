//! The explicit marks around an answer. Each search takes time in proportion to the text.

use std::ops::Range;

use super::{remark, sentence, tag};

/// Boxes in a row that are read as one list, at most.
const MOST_BOXES: usize = 32;
/// Bytes between two boxes of one list, at most.
const LONGEST_JOINT: usize = 40;

pub enum Marked<'a> {
    Boxed(String),
    /// Inside answer tags or a JSON field, or after `####`, where there may be prose too.
    Delimited(&'a str),
}

impl Marked<'_> {
    pub fn text(&self) -> &str {
        match self {
            Self::Boxed(text) => text,
            Self::Delimited(text) => text,
        }
    }
}

/// The inside of the last closed `\boxed{…}` or `\fbox{…}`.
pub fn last_box(text: &str) -> Option<&str> {
    boxes(text).pop().map(|inside| &text[inside])
}

/// Turns each `\text{…}` into plain prose.
pub fn unwrap_text(latex: &str) -> String {
    let unwrap = |(at, piece): (usize, &str)| piece.replacen('}', " ", at.min(1));
    latex.split("\\text{").enumerate().map(unwrap).collect::<Vec<_>>().join(" ")
}

/// What the last mark of any kind holds.
pub fn marked(text: &str) -> Option<Marked<'_>> {
    let boxes = filled_boxes(text);
    let hash_line = hash_line(text, remark::is_all);
    let tagged = json_field(text).or_else(|| tag::answer(text, !boxes.is_empty() || hash_line.is_some()));
    last_mark(text, &boxes, [tagged, hash_line])
}

/// A data set marks its answers exactly, so nothing is guessed: a gold answer may itself be markup.
pub fn marked_in_gold(text: &str) -> Option<Marked<'_>> {
    let tagged = || {
        let start = text[..text.rfind("</answer>")?].rfind("<answer>")? + "<answer>".len();
        Some(start..start + text[start..].find("</answer>")?)
    };
    last_mark(text, &filled_boxes(text), [tagged(), hash_line(text, |_| false)])
}

/// The text or number under `"answer"` or `"final_answer"`, in a reply that ends with a JSON object.
fn json_field(text: &str) -> Option<Range<usize>> {
    const KEY_END: &str = "answer\":";
    let object = text.trim_end().trim_end_matches(['`', '\n']).strip_suffix('}')?;
    let value = object[object.rfind(KEY_END)? + KEY_END.len()..].trim_start();
    let start = object.len() - value.len();
    match value.strip_prefix('"') {
        Some(quoted) => Some(start + 1..start + 1 + quoted.find('"')?),
        None if value.starts_with(['[', '{']) => None,
        None => Some(start..start + value.find([',', '\n']).unwrap_or(value.len())),
    }
}

fn filled_boxes(text: &str) -> Vec<Range<usize>> {
    boxes(text).into_iter().filter(|inside| !text[inside.clone()].trim_start().is_empty()).collect()
}

fn last_mark<'a>(
    text: &'a str,
    boxes: &[Range<usize>],
    delimited: [Option<Range<usize>>; 2],
) -> Option<Marked<'a>> {
    let delimited = delimited.into_iter().flatten().max_by_key(|inside| inside.start);
    match (boxes.last(), delimited) {
        (Some(last), Some(inside)) if last.end < inside.start => Some(Marked::Delimited(&text[inside])),
        (Some(_), _) => Some(Marked::Boxed(closing_boxes(text, boxes))),
        (None, inside) => inside.map(|inside| Marked::Delimited(&text[inside])),
    }
}

/// The insides of the closed boxes, in the order in which they close.
fn boxes(text: &str) -> Vec<Range<usize>> {
    let mut closed = Vec::new();
    // For each open box: where its inside starts, and the depth of braces outside it.
    let mut open: Vec<(usize, usize)> = Vec::new();
    let mut depth = 0_usize;
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'{' => {
                let before = text[..at].trim_ascii_end();
                if ["\\boxed", "\\fbox", "\\framebox"].iter().any(|name| before.ends_with(name)) {
                    open.push((at + 1, depth));
                }
                depth += 1;
            }
            b'}' => {
                depth = depth.saturating_sub(1);
                closed.extend(open.pop_if(|(_, outside)| *outside == depth).map(|(start, _)| start..at));
            }
            _ => {}
        }
    }
    closed
}

/// The last box, with those that only "or", "and" or a comma joins to it: a list of solutions, or a hedge.
fn closing_boxes(text: &str, boxes: &[Range<usize>]) -> String {
    let mut answer = boxes.last().map_or("", |last| text[last.clone()].trim()).to_string();
    for pair in boxes.windows(2).rev().take(MOST_BOXES) {
        let Some(joint) = text.get(pair[0].end..pair[1].start).and_then(joint) else { break };
        let earlier = text[pair[0].clone()].trim();
        if earlier != answer {
            answer = format!("{earlier}{joint}{answer}");
        }
    }
    answer
}

fn joint(between: &str) -> Option<&'static str> {
    if between.len() > LONGEST_JOINT || between.contains(['.', '\n']) {
        return None;
    }
    let is_layout =
        |word: &&str| word.len() == 1 || matches!(*word, "boxed" | "fbox" | "text" | "quad" | "qquad");
    let words: Vec<&str> = sentence::words(between).filter(|word| !is_layout(word)).collect();
    match words[..] {
        ["or"] | ["or", "maybe" | "perhaps" | "possibly"] => Some(" or "),
        ["and"] => Some(", "),
        [] if between.replace("\\,", "").contains(',') => Some(", "),
        _ => None,
    }
}

/// The rest of the last `####` line, unless that is a Markdown heading. A formula with only a remark below is none.
fn hash_line(text: &str, is_remark: fn(&str) -> bool) -> Option<Range<usize>> {
    let start = text.rfind("####")? + "####".len();
    let (line, after) = text[start..].split_once('\n').unwrap_or((&text[start..], ""));
    let first = line.split_whitespace().next()?;
    let is_numbered_heading = first.ends_with(['.', ':', ')']) && first != line.trim();
    let is_value = sentence::has_digit(first) && !is_numbered_heading;
    let is_letter = line.trim().trim_matches(['(', ')']).len() == 1;
    let is_formula = line.contains(['\\', '$', '=']) && !is_numbered_heading;
    let is_last = after.trim_start().is_empty() || (is_formula && is_remark(after));
    (is_value || is_letter || is_last).then_some(start..start + line.len())
}
