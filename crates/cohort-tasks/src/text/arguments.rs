//! Gives a call's arguments the types that its tool declares.
//!
//! In XML every argument is text. In JSON, models often put a number in quotes.

use std::collections::HashSet;

use cohort_verify::{CallSyntax, ToolCall};
use serde_json::Value;

/// `schemas` describes the tools as OpenAI's API does. Text that fits no declared type stays text.
pub(crate) fn give_declared_types(call: &mut ToolCall, schemas: &[Value]) {
    let mut tools = schemas.iter().map(|schema| &schema["function"]);
    let Some(tool) = tools.find(|tool| tool["name"] == call.name) else { return };
    for (name, value) in &mut call.arguments {
        let Some(text) = value.as_str() else { continue };
        let types = declared_types(&tool["parameters"], name);
        let exact = match call.syntax {
            CallSyntax::Xml => types.iter().find_map(|kind| read_exactly_as(kind, text)),
            CallSyntax::Json => None,
        };
        let loose = || types.iter().find_map(|kind| read_loosely_as(kind, text));
        if let Some(meant) = exact.or_else(|| loose().filter(|_| !types.contains(&"string"))) {
            *value = meant;
        }
    }
}

/// Pydantic, and so most agent libraries, describes a nested object by a `$ref` into the `parameters`.
fn declared_types<'a>(parameters: &'a Value, name: &str) -> Vec<&'a str> {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    let mut types = Vec::new();
    let mut followed = HashSet::new();
    let mut unread = vec![&parameters["properties"][name]];
    while let Some(schema) = unread.pop() {
        types.extend(items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str));
        if schema.get("type").is_none() {
            types.extend(items(&schema["enum"]).chain(schema.get("const")).map(type_of));
        }
        types.extend((schema["nullable"] == true).then_some("null"));
        unread.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| items(&schema[key])).rev());
        let reference = schema["$ref"].as_str().filter(|reference| followed.insert(*reference));
        unread.extend(reference.and_then(|reference| parameters.pointer(reference.strip_prefix('#')?)));
    }
    types
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// As a template would have written the value: in JSON, or with Python's constants. So `007` is no number.
fn read_exactly_as(kind: &str, text: &str) -> Option<Value> {
    let value = match text.trim() {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        json => serde_json::from_str(json).ok()?,
    };
    let fits = match kind {
        "string" => false,
        "integer" => value.is_number() && !text.contains(['.', 'e', 'E']),
        other => other == type_of(&value),
    };
    fits.then_some(value)
}

fn read_loosely_as(kind: &str, text: &str) -> Option<Value> {
    let json = || serde_json::from_str::<Value>(text).ok();
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    match (kind, text.trim().to_lowercase().as_str()) {
        ("boolean", "true" | "1") => Some(true.into()),
        ("boolean", "false" | "0") => Some(false.into()),
        ("null", "null" | "none") => Some(Value::Null),
        ("integer", digits) => digits
            .parse::<i64>()
            .ok()
            .or_else(|| Some(digits.parse().ok().filter(whole)? as i64))
            .map(Value::from),
        ("number", digits) => {
            json().or_else(|| digits.parse::<f64>().ok().map(Value::from)).filter(Value::is_number)
        }
        ("array", _) => json().filter(Value::is_array),
        ("object", _) => json().filter(Value::is_object),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn typed(syntax: CallSyntax, schema: Value, text: &str) -> Value {
        let definitions = json!({"Place": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}});
        let parameters = json!({"properties": {"a": schema}, "$defs": definitions});
        let arguments = [("a".to_owned(), text.into())].into_iter().collect();
        let mut call = ToolCall { name: "f".into(), arguments, syntax };
        give_declared_types(&mut call, &[json!({"function": {"name": "f", "parameters": parameters}})]);
        call.arguments["a"].take()
    }

    #[test]
    fn text_is_read_only_as_a_type_that_the_tool_declares() {
        for (schema, text, meant) in [
            (json!({"type": "integer"}), " 3.0", json!(3)),
            (json!({"type": "integer"}), "3.5", json!("3.5")),
            (json!({"type": "number"}), "NaN", json!("NaN")),
            (json!({"type": "number"}), ".5", json!(0.5)),
            (json!({"type": "string"}), "true", json!("true")),
            (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
            (json!({"type": "boolean", "nullable": true}), "None", Value::Null),
            (json!({"anyOf": [{"type": "array"}, {"type": "boolean"}]}), "True", json!(true)),
            (json!({"enum": [1, 2]}), "2", json!(2)),
            (json!({"$ref": "#/$defs/Place"}), "{\"x\": 1}", json!({"x": 1})),
            (json!({"$ref": "#/$defs/Loop"}), "3", json!("3")),
            (json!({}), "3", json!("3")),
        ] {
            for syntax in [CallSyntax::Json, CallSyntax::Xml] {
                assert_eq!(typed(syntax, schema.clone(), text), meant, "{text} in {syntax:?}");
            }
        }
    }

    #[test]
    fn where_text_would_do_too_only_xml_is_read_and_only_in_a_templates_spelling() {
        let schema = json!({"type": ["integer", "string"], "nullable": true});
        for (text, meant) in
            [("3", json!(3)), ("007", json!("007")), ("None", Value::Null), ("none", json!("none"))]
        {
            assert_eq!(typed(CallSyntax::Xml, schema.clone(), text), meant);
            assert_eq!(typed(CallSyntax::Json, schema.clone(), text), text);
        }
    }
}
