//! The limits that TRL puts on an episode with tools.

use super::Dialect;
use super::translator::{Given, Translator};
use crate::support::error::Result;

pub fn has_tools(translator: &Translator) -> bool {
    !translator.own.value("workflow.tools").is_null()
}

/// The results of the last iteration get one more reply.
pub fn iterations(translator: &mut Translator, option: &Given) -> Result<()> {
    let iterations = if option.is("0") { 0 } else { option.count()? };
    translator.set(option, "workflow.max_turns", iterations + 1);
    Ok(())
}

/// `max_completion_length` bounds all that follows the prompt, and by default nothing else does.
pub fn bound_episodes(translator: &mut Translator) {
    if !has_tools(translator) {
        return;
    }
    if translator.takes_defaults_of(Dialect::Trl) {
        translator.defaults("workflow.max_tokens=512 workflow.max_turns=100000");
    }
    if let Some(limit) = translator.get("max_completion_length") {
        translator.imply(&limit, "workflow.max_tokens", limit.entry.value.clone());
    }
}
