//! YAML values in and out. What is printed reads the same in YAML 1.1 and 1.2, and cannot drive a terminal.

use serde_json::Value;

pub fn parse(text: &str) -> Result<Value, String> {
    read(text, true)
}

/// As YAML 1.1 and Python read it, where a bare `yes`, `no`, `on` or `off` is a switch. Null if it is no YAML.
pub fn parse_with_switches(text: &str) -> Value {
    read(text, false).unwrap_or_default()
}

fn read(text: &str, strict_booleans: bool) -> Result<Value, String> {
    let options = serde_saphyr::options! {
        strict_booleans: strict_booleans,
        leading_zero_numbers_as_strings: true,
        // Otherwise text that begins with `!` loses its first word.
        reject_unsupported_tags: true,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        message.trim_start_matches("error: ").to_owned()
    })
}

/// The value of `key=text`. Text is YAML only if all of it is one value, so `a: b` and `1 # 2` stay text.
pub fn parse_typed(text: &str) -> Value {
    let is_delimited = text.starts_with(['[', '{', '"', '\'']);
    match parse(text) {
        Ok(Value::Null) if text == "null" => Value::Null,
        Ok(value @ (Value::Bool(_) | Value::Number(_))) if !text.contains('#') => value,
        Ok(value) if is_delimited => value,
        _ => text.into(),
    }
}

/// A value on one line.
pub fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => string(text),
        // YAML 1.1 reads `1e-6` as text, and `Display` writes no exponent.
        Value::Number(number) if number.is_f64() => {
            let digits = number.as_f64().unwrap_or_default().to_string();
            if digits.contains('.') { digits } else { digits + ".0" }
        }
        Value::Array(items) => format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", ")),
        Value::Object(map) => {
            let pairs = map.iter().map(|(key, value)| format!("{}: {}", string(key), inline(value)));
            format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

fn string(text: &str) -> String {
    const NOT_TEXT: [&str; 12] =
        ["null", "true", "false", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
        && !NOT_TEXT.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain {
        return text.to_owned();
    }
    // JSON's escapes are YAML's too, but JSON leaves these characters bare.
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.to_string(),
    };
    Value::from(text).to_string().chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn errors_speak_of_the_file_and_not_of_the_parser() {
        for (text, of_parser) in [("a: 1\na: 2", "DuplicateKeyPolicy"), ("a: 1\n---\na: 2", "from_str")] {
            let message = parse(text).unwrap_err();
            assert!(message.contains("line") && !message.contains(of_parser), "{message}");
        }
    }

    #[test]
    fn what_is_printed_reads_back() {
        let pieces = [
            "a", "no", "null", "1", "e", ".", "-", ": ", " #", "\n", "\t", "\"", "'", "\\", "{", ",", " ",
            "é", "\u{1b}", "\u{85}", "\u{2028}", "\u{feff}", "😀", "/", "~",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: String = (0..random.usize(0..5)).map(|_| random.choice(pieces).unwrap()).collect();
            let value = json!({ "text": text, "list": [text, random.f64() * 1e-7, 3.0, 3, null, true] });
            let printed = inline(&value);
            assert_eq!(parse(&printed).unwrap(), value, "{printed}");
            assert!(!printed.contains(char::is_control), "{printed:?}");
        }
    }
}
