//! YAML that is valid, but probably not what its writer meant. It is read as YAML has it, with a warning.

use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span};

use super::layer::Entry;

/// LaTeX's commands that begin like the escapes that people do use: `\n`, `\r` and `\t`.
const LATEX: &str = "nabla ne neg neq newline ni nmid not notin nu rangle rceil rfloor rho right rightarrow rm tag \
                     tan tanh tau text textbf textit textrm texttt tfrac therefore theta tilde times to top triangle";

/// A warning for each doubtful value in `yaml`, with its line.
pub fn in_document(yaml: &str) -> Vec<(usize, String)> {
    let mut doubts = Vec::new();
    // For each open collection: the place of a map's next scalar, or None for a list.
    let mut open: Vec<Option<Place>> = Vec::new();
    for (event, span) in Parser::new_from_str(yaml).map_while(Result::ok) {
        if event.is_node() {
            let key = match open.last_mut() {
                Some(Some(place @ Place::Key)) => {
                    *place =
                        Place::Value(Key { name: event.scalar().map_or("", |(name, _)| name).into(), span });
                    None
                }
                Some(Some(place)) => place.take_key(),
                _ => None,
            };
            let doubt = match event.scalar() {
                Some((_, ScalarStyle::DoubleQuoted { .. })) => span.slice(yaml).and_then(accidental_escape),
                Some((text, ScalarStyle::Plain { .. })) => {
                    key.and_then(|key| in_bare_value(yaml, &key, text, span))
                }
                Some((text, ScalarStyle::SingleQuoted { .. })) => {
                    key.and_then(|key| in_text(&key.name, text))
                }
                _ => None,
            };
            doubts.extend(doubt.map(|doubt| (span.start.line(), doubt)));
        }
        match event {
            Event::MappingStart { .. } => open.push(Some(Place::Key)),
            Event::SequenceStart { .. } => open.push(None),
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => drop(open.pop()),
            _ => {}
        }
    }
    doubts
}

/// For the text of `key`, in which a backslash escapes nothing.
pub fn in_text(key: &str, text: &str) -> Option<String> {
    let has_line_break = text.split("\\n").skip(1).any(|rest| !is_latex(&format!("n{rest}")));
    if key == "rollout.stop" {
        let is_bare = text.contains("\\n") && !text.starts_with(['[', '"']);
        is_bare.then(|| format!(r#"\n in {key} is a backslash and an n. For a new line, write ["\n"]."#))
    } else if !key.ends_with("prompt") {
        None
    } else if text == "None" {
        Some(format!("{key} is the word None. For no text, write null."))
    } else {
        has_line_break.then(|| format!("\\n in {key} is a backslash and an n. For a new line, type one."))
    }
}

/// For an option of the chat template, which may be anything and so is checked nowhere else.
pub fn in_option(entry: &Entry) -> Option<String> {
    let (_, name) = entry.key.split_once("chat_template_kwargs.")?;
    if entry.value.is_null() && name.contains(' ') {
        return Some(format!(
            "`{name}` is an option without a value. Between braces, text with a comma needs quotes."
        ));
    }
    let word = false_word(&entry.value)?;
    Some(format!(
        "{} has the text \"{word}\", which a template takes for true. Write false or null, bare.",
        entry.key
    ))
}

/// Any other path that has a variable in it is not found, but a run's folder would be made.
pub fn in_output(entry: &Entry) -> Option<String> {
    let has_variable = |path: &str| path.starts_with('$') || path.contains("${");
    (entry.key == "output" && entry.value.as_str().is_some_and(has_variable)).then(|| {
        format!(
            "no variable is filled in, so the run's folder is named `{}`. Write the path out.",
            entry.text()
        )
    })
}

fn false_word(value: &Value) -> Option<&str> {
    match value {
        Value::Object(map) => map.values().find_map(false_word),
        Value::String(text) => {
            ["false", "False", "None", "no", "off"].contains(&text.as_str()).then_some(text)
        }
        _ => None,
    }
}

enum Place {
    Key,
    Value(Key),
}

struct Key {
    name: String,
    span: Span,
}

impl Place {
    fn take_key(&mut self) -> Option<Key> {
        match std::mem::replace(self, Self::Key) {
            Self::Value(key) => Some(key),
            Self::Key => None,
        }
    }
}

/// `quoted` is as it stands in the file.
fn accidental_escape(quoted: &str) -> Option<String> {
    let mut rest = quoted;
    while let Some((_, escaped)) = rest.split_once('\\') {
        let mut characters = escaped.chars();
        let letter = characters.next()?;
        if "0abefvLNP_".contains(letter) || is_latex(escaped) {
            let word: String =
                escaped.chars().take(1).chain(letters(characters.as_str()).chars().take(20)).collect();
            return Some(format!(
                "between double quotes, the \\{letter} of \\{word} is an invisible character. To keep the \
                 backslash, double it or use single quotes."
            ));
        }
        rest = characters.as_str();
    }
    None
}

/// Whether `text`, which follows a backslash, begins with one of [`LATEX`].
fn is_latex(text: &str) -> bool {
    LATEX.split_whitespace().any(|command| command == letters(text))
}

fn letters(text: &str) -> &str {
    text.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default()
}

/// The parser makes up a text for a value that is left out, which then does not stand at its place.
fn is_empty(yaml: &str, text: &str, span: Span) -> bool {
    matches!(text, "" | "~") && span.slice(yaml) != Some("~")
}

fn in_bare_value(yaml: &str, key: &Key, text: &str, span: Span) -> Option<String> {
    // A key with a colon or a space in it is dealt with as an entry.
    let is_forgotten = is_empty(yaml, text, span) && !key.name.contains([':', '=', ' ']);
    let forgotten = is_forgotten
        .then(|| format!("{} has no value, so it is unset. If you mean that, write null.", key.name));
    cut_by_comment(yaml, key, text, span).or(forgotten).or_else(|| in_text(&key.name, text))
}

/// `#` begins a comment even in the middle of a sentence. One that is set apart as comments are is taken for one.
fn cut_by_comment(yaml: &str, key: &Key, text: &str, span: Span) -> Option<String> {
    let is_prompt = ["prompt", "template", "system", "pattern"].iter().any(|end| key.name.ends_with(end));
    let rest = if is_empty(yaml, text, span) {
        yaml[key.span.end.byte_offset()?..].trim_start().strip_prefix(':')?
    } else {
        &yaml[span.end.byte_offset()?..]
    };
    let comment = rest.trim_start().lines().next().filter(|line| line.starts_with('#'))?;
    let gap = &rest[..rest.len() - rest.trim_start().len()];
    let is_spaced = comment.starts_with("# ");
    let is_cut = match gap.rsplit_once('\n') {
        Some((_, indent)) => is_prompt && indent.len() > key.span.start.col(),
        None if is_prompt => text != "null" && !(is_spaced && gap.len() > 1),
        None => text.contains(' ') && !is_spaced,
    };
    is_cut.then(|| {
        format!(
            "{} ends before `{comment}`, since # begins a comment. Put the text in single quotes, with all that \
             belongs to it.",
            key.name
        )
    })
}
