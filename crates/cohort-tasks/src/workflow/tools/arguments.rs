//! Models often put a number in quotes. Where a tool takes no text, it gets what the text stands for.

use cohort_verify::ToolCall;
use serde_json::Value;

pub(super) fn give_declared_types(call: &mut ToolCall, schemas: &[Value]) {
    let mut tools = schemas.iter().map(|schema| &schema["function"]);
    let Some(tool) = tools.find(|tool| tool["name"] == call.name) else { return };
    for (name, value) in &mut call.arguments {
        let types = declared_types(&tool["parameters"]["properties"][name]);
        if let Some(text) = value.as_str().filter(|_| !types.contains(&"string"))
            && let Some(meant) = types.iter().find_map(|kind| read_as(kind, text))
        {
            *value = meant;
        }
    }
}

fn declared_types(schema: &Value) -> Vec<&str> {
    let own = &schema["type"];
    let own =
        own.as_array().map_or(std::slice::from_ref(own), Vec::as_slice).iter().filter_map(Value::as_str);
    let alternatives = schema["anyOf"].as_array().into_iter().flatten().flat_map(declared_types);
    own.chain(alternatives).chain((schema["nullable"] == true).then_some("null")).collect()
}

fn read_as(kind: &str, text: &str) -> Option<Value> {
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
        ("number", _) => json().filter(Value::is_number),
        ("array", _) => json().filter(Value::is_array),
        ("object", _) => json().filter(Value::is_object),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_is_read_only_as_a_type_that_the_tool_declares() {
        for (schema, text, meant) in [
            (json!({"type": "integer"}), " 3.0", json!(3)),
            (json!({"type": "integer"}), "3.5", json!("3.5")),
            (json!({"type": "number"}), "NaN", json!("NaN")),
            (json!({"type": ["integer", "string"]}), "3", json!("3")),
            (json!({"type": "boolean", "nullable": true}), "None", Value::Null),
            (json!({"anyOf": [{"type": "array"}, {"type": "boolean"}]}), "True", json!(true)),
            (json!({}), "3", json!("3")),
        ] {
            let tool = json!({"function": {"name": "f", "parameters": {"properties": {"a": schema}}}});
            let arguments = [("a".to_owned(), text.into())].into_iter().collect();
            let mut call = ToolCall { name: "f".into(), arguments };
            give_declared_types(&mut call, &[tool]);
            assert_eq!(call.arguments["a"], meant, "{text}");
        }
    }
}
