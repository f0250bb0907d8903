//! OmegaConf's references: `${a.b}`, `${.sibling}`, `${list[0]}` and `${oc.env:NAME,default}`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::settings::Entry;
use crate::support::error::Result;

const OPENING: &str = "${";
const MOST_DEPTH: usize = 64;
/// A few references that each repeat another would otherwise fill the memory.
const MOST_BYTES: usize = 4 << 20;

/// The values that references may name, by their dotted keys.
pub struct Document {
    pub values: BTreeMap<String, Value>,
    /// Whether the first key may refer to the second although that has no value.
    pub may_lack: fn(&str, &str) -> bool,
}

/// The work on one entry. Its errors are causes, to which that entry is added.
struct Resolution<'a> {
    document: &'a Document,
    /// The keys whose values are being worked out, from the entry's own on.
    trail: Vec<String>,
    depth: usize,
    bytes: usize,
}

impl Document {
    /// The value of `entry` with its references filled in, if it has any.
    pub fn resolve(&self, entry: &Entry) -> Result<Option<Value>> {
        if !entry.value.to_string().contains(OPENING) {
            return Ok(None);
        }
        let mut resolution = Resolution { document: self, trail: Vec::new(), depth: 0, bytes: 0 };
        resolution.enter(&entry.key, &entry.value).map(Some).map_err(|cause| entry.fault(cause))
    }
}

/// `a` and `a.b` for `a.b.c`.
pub fn sections_of(key: &str) -> impl DoubleEndedIterator<Item = &str> {
    key.match_indices('.').map(|(end, _)| &key[..end])
}

impl Resolution<'_> {
    /// The `value` that stands at `key`, filled in.
    fn enter(&mut self, key: &str, value: &Value) -> Result<Value, String> {
        if self.trail.iter().any(|earlier| earlier == key) {
            let circle = self.trail.join(" -> ");
            return Err(format!(
                "the references go in a circle, {circle} -> {key}; give one of them a value"
            ));
        }
        self.trail.push(key.to_owned());
        let mut inner = |name: &str, value| self.enter(&format!("{key}.{name}"), value);
        let filled = match value {
            Value::Array(items) => {
                items.iter().enumerate().map(|(index, item)| inner(&index.to_string(), item)).collect()
            }
            Value::Object(map) => {
                map.iter().map(|(name, item)| Ok((name.clone(), inner(name, item)?))).collect()
            }
            Value::String(text) => self.fill(text),
            _ => Ok(value.clone()),
        };
        self.trail.pop();
        filled
    }

    /// A reference that is all of `text` keeps its type. Any other becomes text.
    fn fill(&mut self, text: &str) -> Result<Value, String> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, opened)) = rest.split_once(OPENING) {
            // As in OmegaConf, a backslash keeps `${` as text, and two stand for one.
            let backslashes = before.len() - before.trim_end_matches('\\').len();
            filled += &before[..before.len() - backslashes.div_ceil(2)];
            if !backslashes.is_multiple_of(2) {
                filled += OPENING;
                rest = opened;
                continue;
            }
            let (reference, after) = split_outside_braces(opened, '}')
                .ok_or(r"a `${` is not closed; add its `}`, or write `\${` to keep it as text")?;
            let value = self.follow(reference.trim())?;
            if text.len() == OPENING.len() + reference.len() + 1 {
                return Ok(value);
            }
            filled += &as_python_prints(&value);
            rest = after;
        }
        Ok((filled + rest).into())
    }

    fn follow(&mut self, reference: &str) -> Result<Value, String> {
        self.depth += 1;
        if self.depth > MOST_DEPTH {
            return Err(format!("its references are more than {MOST_DEPTH} deep; write the value out"));
        }
        let value = match split_outside_braces(reference, ':') {
            Some(("oc.env", arguments)) => self.variable(arguments)?,
            Some((resolver, _)) => {
                return Err(format!("Cohort has oc.env, but no resolver `{resolver}`; write the value out"));
            }
            None => {
                let path = as_python_prints(&self.fill(reference)?);
                self.value_at(&self.absolute(&path))?
            }
        };
        self.depth -= 1;
        self.bytes += value.to_string().len();
        if self.bytes > MOST_BYTES {
            return Err(format!(
                "its references come to more than {} MB; write the value out",
                MOST_BYTES >> 20
            ));
        }
        Ok(value)
    }

    fn variable(&mut self, arguments: &str) -> Result<Value, String> {
        let parts = split_outside_braces(arguments, ',');
        let name = as_python_prints(&self.fill(parts.map_or(arguments, |(name, _)| name).trim())?);
        match (std::env::var(&name), parts.map(|(_, default)| default.trim())) {
            (Ok(text), _) => Ok(text.into()),
            (_, Some("null")) => Ok(Value::Null),
            (_, Some(default)) => {
                let unquoted =
                    ['"', '\''].iter().find_map(|&quote| default.strip_prefix(quote)?.strip_suffix(quote));
                self.fill(unquoted.unwrap_or(default))
            }
            (_, None) => Err(format!("set the environment variable {name}")),
        }
    }

    /// Each leading dot of `path` goes up one level from the key that has the reference.
    fn absolute(&self, path: &str) -> String {
        let below = path.trim_start_matches('.');
        let levels = path.len() - below.len();
        let section = levels.checked_sub(1).and_then(|up| sections_of(self.trail.last()?).nth_back(up));
        let key = format!("{}.{below}", section.unwrap_or_default());
        key.replace('[', ".")
            .replace(']', "")
            .split('.')
            .filter(|name| !name.is_empty())
            .collect::<Vec<_>>()
            .join(".")
    }

    fn value_at(&mut self, key: &str) -> Result<Value, String> {
        let Document { values, may_lack } = self.document;
        let mut found = match values.get(key) {
            Some(value) => Some(self.enter(key, value)?),
            None => self.part_of_value(key)?,
        };
        let prefix = format!("{key}.");
        for (member, value) in
            values.range(prefix.clone()..).take_while(|(other, _)| other.starts_with(&prefix))
        {
            let names = member[prefix.len()..].split('.');
            *place_in(found.get_or_insert_default(), names) = self.enter(member, value)?;
        }
        let is_excused = self.trail.first().is_some_and(|asking| may_lack(asking, key));
        found.or(is_excused.then_some(Value::Null)).ok_or_else(|| {
            format!("it refers to {key}, which has no value; correct that name, or give it one")
        })
    }

    /// `key` may lead into a list, or into a section that is itself a reference.
    fn part_of_value(&mut self, key: &str) -> Result<Option<Value>, String> {
        let values = &self.document.values;
        let Some((section, whole)) = sections_of(key).rev().find_map(|section| values.get_key_value(section))
        else {
            return Ok(None);
        };
        let pointer = key[section.len()..].replace('.', "/");
        // The rest of a list may refer to this part, so it is left alone.
        match whole.pointer(&pointer) {
            Some(part) => self.enter(key, part).map(Some),
            None => Ok(self.enter(section, whole)?.pointer(&pointer).cloned()),
        }
    }
}

/// The place that `names` lead to from `root`, with a map made for each on the way.
pub fn place_in<'a, 'b>(root: &'a mut Value, names: impl Iterator<Item = &'b str>) -> &'a mut Value {
    names.fold(root, |map, name| {
        if !map.is_object() {
            *map = json!({});
        }
        &mut map[name]
    })
}

/// The text on both sides of the first `sign` that no inner reference encloses.
fn split_outside_braces(text: &str, sign: char) -> Option<(&str, &str)> {
    let mut open = 0_usize;
    for (at, character) in text.char_indices() {
        match character {
            _ if character == sign && open == 0 => return Some((&text[..at], &text[at + 1..])),
            '{' => open += 1,
            '}' => open = open.saturating_sub(1),
            _ => {}
        }
    }
    None
}

fn as_python_prints(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Source;

    fn resolve(values: &Value, text: &str) -> Result<Option<Value>, String> {
        let values = values.as_object().unwrap().clone().into_iter().collect();
        let document = Document { values, may_lack: |_, _| false };
        let entry = Entry::new("box.asked", text.into(), Source::CommandLine.into());
        document.resolve(&entry).map_err(|error| error.to_string())
    }

    #[test]
    fn references_are_filled_in_as_omegaconf_does() {
        let values = json!({
            "size": 4, "field": "size", "on": true, "box.side": "${size}", "shelf.top": 1, "shelf.low.end": "${size}",
            "twin": "${shelf}", "jobs": [{"cores": "${size}"}, {"cores": "${jobs[0].cores}", "same": "${.cores}"}],
        });
        let cases = [
            ("${size}", json!(4)),
            ("${ size }", json!(4)),
            ("n${size}-${on}", json!("n4-True")),
            ("${.side}", json!(4)),
            ("${..size}", json!(4)),
            ("${${field}}", json!(4)),
            ("${shelf}", json!({"low": {"end": 4}, "top": 1})),
            ("${twin.low.end}", json!(4)),
            ("${jobs.1.same}", json!(4)),
            ("${jobs}", json!([{"cores": 4}, {"cores": 4, "same": 4}])),
            (r"\${size} \\${size}", json!(r"${size} \4")),
            ("${oc.env:COHORT_NO_SUCH_VARIABLE,'a, b'}/${size}", json!("a, b/4")),
            ("${oc.env:COHORT_NO_SUCH_VARIABLE, x${size}}", json!("x4")),
            ("${oc.env:COHORT_NO_SUCH_VARIABLE,null}", json!(null)),
        ];
        for (text, expected) in cases {
            assert_eq!(resolve(&values, text), Ok(Some(expected)), "{text}");
        }
        assert_eq!(resolve(&values, "$5 {each}"), Ok(None));
    }

    #[test]
    fn a_reference_that_leads_nowhere_or_too_far_is_an_error() {
        let mut values = json!({"a": "${b}", "b": "x${a}", "copies0": "x".repeat(1000), "chain0": 1});
        for link in 1..100 {
            values[format!("copies{link}")] = format!("${{copies{}}}", link - 1).repeat(8).into();
            values[format!("chain{link}")] = format!("${{chain{}}}", link - 1).into();
        }
        let cases = [
            ("${a}", "box.asked -> a -> b -> a"),
            ("${c}", "refers to c, which has no value"),
            ("${a", "not closed"),
            ("${now:%H}", "no resolver `now`"),
            ("${oc.env:COHORT_NO_SUCH_VARIABLE}", "set the environment variable"),
            ("${chain99}", "deep"),
            ("${copies20}", "MB"),
        ];
        for (text, cause) in cases {
            let message = resolve(&values, text).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
