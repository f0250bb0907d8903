//! Lists and maps that are stored as text: as JSON, or as Python, pandas and numpy print them.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Number, Value};

const MAX_DEPTH: usize = 32;

/// The list or map that all of `text` spells.
pub(super) fn parse(text: &str) -> Option<Value> {
    let mut parser = Parser { rest: text.trim() };
    if !parser.rest.starts_with(['[', '{']) && !parser.rest.starts_with("array(") {
        return None;
    }
    parser.value(0).filter(|_| parser.rest.is_empty())
}

/// The list or map that `value` spells, or else `value`.
pub(super) fn structured(value: &Value) -> Cow<'_, Value> {
    value.as_str().and_then(parse).map_or(Cow::Borrowed(value), Cow::Owned)
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        static CALL: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^(array|list|np\.\w+)\(").expect("a valid pattern"));
        static CALL_END: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^(,\s*dtype=[^)]*)?\)").expect("a valid pattern"));
        if depth > MAX_DEPTH {
            None
        } else if self.eat("[") {
            self.list("]", depth)
        } else if self.eat("(") {
            self.list(")", depth)
        } else if self.eat("{") {
            self.map(depth)
        } else if self.rest.starts_with(['\'', '"']) {
            self.string().map(Value::from)
        } else if let Some(call) = CALL.find(self.rest) {
            self.rest = &self.rest[call.end()..];
            let value = self.value(depth + 1)?;
            self.rest = &self.rest[CALL_END.find(self.rest)?.end()..];
            Some(value)
        } else {
            self.word()
        }
    }

    /// Passes white space, and then `token` if it comes next.
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    /// numpy parts its items by white space alone.
    fn list(&mut self, end: &str, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(self.value(depth + 1)?);
            if !(self.rest.starts_with(char::is_whitespace) | self.eat(",") || self.rest.starts_with(end)) {
                return None;
            }
        }
        Some(items.into())
    }

    fn map(&mut self, depth: usize) -> Option<Value> {
        let mut fields = Map::new();
        while !self.eat("}") {
            let key = match self.value(depth + 1)? {
                Value::String(text) => text,
                other => other.to_string(),
            };
            self.eat(":").then_some(())?;
            fields.insert(key, self.value(depth + 1)?);
            self.eat(",");
        }
        Some(fields.into())
    }

    fn word(&mut self) -> Option<Value> {
        let end = self.rest.find(|c: char| c.is_whitespace() || ",:]})".contains(c))?;
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        match word {
            "None" | "null" | "nan" | "NaN" => Some(Value::Null),
            "True" | "true" | "np.True_" => Some(true.into()),
            "False" | "false" | "np.False_" => Some(false.into()),
            // numpy prints 3.0 as `3.`.
            _ => word.strip_suffix('.').unwrap_or(word).parse::<Number>().ok().map(Value::from),
        }
    }

    fn string(&mut self) -> Option<String> {
        let quote = self.character()?;
        let mut text = String::new();
        loop {
            match self.character()? {
                '\\' => self.escape(&mut text)?,
                character if character == quote => return Some(text),
                character => text.push(character),
            }
        }
    }

    fn escape(&mut self, text: &mut String) -> Option<()> {
        match self.character()? {
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'x' => text.push(char::from_u32(self.hexadecimal(2)?)?),
            'U' => text.push(char::from_u32(self.hexadecimal(8)?)?),
            'u' => {
                let mut units = vec![self.hexadecimal(4)? as u16];
                while let Some(rest) = self.rest.strip_prefix("\\u") {
                    self.rest = rest;
                    units.push(self.hexadecimal(4)? as u16);
                }
                text.push_str(&String::from_utf16(&units).ok()?);
            }
            character @ ('\\' | '\'' | '"' | '/') => text.push(character),
            // Python prints no `\b` or `\f`, so these are `\boxed` and `\frac`.
            other => text.extend(['\\', other]),
        }
        Some(())
    }

    fn hexadecimal(&mut self, digits: usize) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(digits)?;
        self.rest = rest;
        u32::from_str_radix(digits, 16).ok()
    }

    fn character(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        characters.next().inspect(|_| self.rest = characters.as_str())
    }
}
