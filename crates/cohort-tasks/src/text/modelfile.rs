//! Ollama's `Modelfile`. Ollama reads neither Jinja nor `generation_config.json`, so it is told the same in its own terms.

use super::generation::Sampling;
use super::{Framing, Tokenizer};
use crate::episode::{Message, Prompt};

pub(super) const MODELFILE: &str = "Modelfile";
/// Stands for the text of a message.
const PLACEHOLDER: &str = "\u{e000}message\u{e000}";
/// Begins and ends a value. A Modelfile has no escapes.
const FENCE: &str = "\"\"\"";

/// What a prompt has around the text of its messages.
struct Seams {
    /// Before the first question, if the caller gives no system message. It holds the run's own.
    opening: String,
    before_system: String,
    after_system: String,
    before_reply: String,
    after_reply: String,
    closing: String,
}

/// `None` if the chat template does not show where a question goes.
pub(super) fn modelfile(tokenizer: &Tokenizer, sampling: Sampling, stop: &[String]) -> Option<String> {
    let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, max_tokens } = sampling;
    let mut lines = vec![
        "# For Ollama: ollama create NAME --file Modelfile".to_owned(),
        "FROM ./model.gguf".to_owned(),
        format!("TEMPLATE {FENCE}{}{FENCE}", Seams::of(tokenizer)?.go_template()),
        format!("PARAMETER temperature {temperature}"),
        format!("PARAMETER top_k {top_k}"),
        format!("PARAMETER top_p {top_p}"),
        format!("PARAMETER min_p {min_p}"),
        format!("PARAMETER repeat_penalty {repetition_penalty}"),
    ];
    lines.extend(max_tokens.map(|count| format!("PARAMETER num_predict {count}")));
    let end_tokens = tokenizer.end_tokens().iter().filter_map(|&id| tokenizer.spell(&[id]).ok());
    lines.extend(
        end_tokens.chain(stop.iter().cloned()).filter(|text| !text.is_empty()).map(|text| stop_line(&text)),
    );
    Some(lines.join("\n") + "\n")
}

fn stop_line(text: &str) -> String {
    // Ollama would drop such a character without a word.
    let is_lost = |c: char| (c.is_control() || c.is_whitespace()) && !matches!(c, '\n' | '\t' | ' ');
    if text.contains(FENCE) || text.contains(is_lost) {
        return format!(
            "# A Modelfile cannot hold this stop string, so give it in each request: {}",
            go_string(text)
        );
    }
    format!("PARAMETER stop {FENCE}{text}{FENCE}")
}

impl Seams {
    /// Found by rendering conversations of placeholders.
    fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let [opening, closing] = around(tokenizer, Prompt::Text(PLACEHOLDER.to_owned()))?;
        let conversation = |roles: &[&str]| {
            Prompt::Messages(roles.iter().map(|role| Message::new(role, PLACEHOLDER)).collect())
        };
        let with_system =
            around(tokenizer, conversation(&["system", "user"])).filter(|_| tokenizer.is_chat());
        let [before_system, after_system, _] = with_system.unwrap_or_else(|| {
            let start = if tokenizer.is_chat() { opening.clone() } else { String::new() };
            [start, "\n\n".to_owned(), String::new()]
        });
        let continued =
            around(tokenizer, conversation(&["user", "assistant", "user"])).filter(|_| tokenizer.is_chat());
        let [_, before_reply, after_reply, _] =
            continued.unwrap_or_else(|| [String::new(), closing.clone(), "\n\n".to_owned(), String::new()]);
        Some(Self { opening, before_system, after_system, before_reply, after_reply, closing })
    }

    fn go_template(&self) -> String {
        let Self { opening, before_system, after_system, before_reply, after_reply, closing } = self;
        let print = |text| format!("{{{{ {} }}}}", go_string(text));
        [
            r#"{{- $previous := "" }}"#.to_owned(),
            "{{- range .Messages }}".to_owned(),
            r#"{{- if eq .Role "system" }}"#.to_owned() + &print(before_system),
            r#"{{- else if eq .Role "assistant" }}"#.to_owned() + &print(before_reply),
            r#"{{- else if eq $previous "" }}"#.to_owned() + &print(opening),
            r#"{{- else if eq $previous "system" }}"#.to_owned() + &print(after_system),
            "{{- else }}".to_owned() + &print(after_reply),
            "{{- end }}{{ .Content }}{{ $previous = .Role }}".to_owned(),
            "{{- end }}".to_owned() + &print(closing),
        ]
        .join("\n")
    }
}

/// The text before, between and after the placeholders of `prompt`, without a first token that Ollama adds by itself.
fn around<const N: usize>(tokenizer: &Tokenizer, prompt: Prompt) -> Option<[String; N]> {
    let text = tokenizer.render_framed(&prompt, &Framing::default()).ok()?.text;
    let added = tokenizer.spell(&tokenizer.encode_text("", true).ok()?).ok()?;
    let text = text.strip_prefix(&added).unwrap_or(&text);
    Vec::from_iter(text.split(PLACEHOLDER).map(str::to_owned)).try_into().ok()
}

/// One line of characters that Ollama's reader keeps, with no fence in it.
fn go_string(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' | '\n' => character.escape_default().to_string(),
        ' '..='~' => character.to_string(),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}
