//! Values as Python writes them: the `tojson` filter of transformers, which is `json.dumps`, and `string`.

use minijinja::value::Kwargs;
use minijinja::{Error, State};
use serde_json::{Number, Value};

use super::jinja::{invalid, pay_for};

struct Style {
    indent: Option<usize>,
    after_item: String,
    after_key: String,
}

pub(super) fn to_json(state: &State, value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    pay_for(state, value, 0)?;
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => usual,
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let text = Style { indent, after_item, after_key }.dumps(&value, 0);
    Ok(if is_ascii { escape_to_ascii(&text) } else { text })
}

/// minijinja's own filter never writes an exponent.
pub(super) fn to_text(state: &State, value: &minijinja::Value) -> Result<minijinja::Value, Error> {
    match value.is_number().then(|| serde_json::to_value(value)) {
        Some(Ok(Value::Number(number))) => Ok(python_number(&number).into()),
        _ => minijinja::filters::string(state, value),
    }
}

/// `json.dumps` with its defaults, except that text is not escaped to ASCII.
pub(crate) fn dumps(value: &Value) -> String {
    Style { indent: None, after_item: ", ".to_owned(), after_key: ": ".to_owned() }.dumps(value, 0)
}

impl Style {
    fn dumps(&self, value: &Value, depth: usize) -> String {
        let inner = |item| self.dumps(item, depth + 1);
        let field = |(key, item): (&String, _)| {
            format!("{}{}{}", Value::from(key.as_str()), self.after_key, inner(item))
        };
        match value {
            Value::Array(items) => format!("[{}]", self.join(items.iter().map(inner).collect(), depth)),
            Value::Object(fields) => format!("{{{}}}", self.join(fields.iter().map(field).collect(), depth)),
            Value::Number(number) => python_number(number),
            scalar => scalar.to_string(),
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(width) = self.indent.filter(|_| !items.is_empty()) else {
            return items.join(&self.after_item);
        };
        let line = |depth| format!("\n{}", " ".repeat(width * depth));
        let separator = format!("{}{}", self.after_item, line(depth + 1));
        format!("{}{}{}", line(depth + 1), items.join(&separator), line(depth))
    }
}

/// Rust's `Debug` turns to an exponent where Python does, but Python signs and pads it: `1e-06`.
fn python_number(number: &Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn escape_to_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}
