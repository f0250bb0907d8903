//! TRL's `generation_kwargs`, which go to transformers' `GenerationConfig` or to vLLM's `SamplingParams`.

use super::rule::Rule::*;
use super::rule::Table;
use super::translator::Translator;

pub const RULES: Table = &[
    ("generation_kwargs.stop_strings generation_kwargs.stop", Optional("rollout.stop")),
    ("generation_kwargs.temperature", Optional("rollout.temperature")),
    ("generation_kwargs.top_p", Optional("rollout.top_p")),
    ("generation_kwargs.top_k", With(super::top_k)),
    ("generation_kwargs.min_p", Optional("rollout.min_p")),
    (MAX_TOKENS, Optional("rollout.max_tokens")),
    ("generation_kwargs.do_sample", Only("true")),
    ("generation_kwargs.num_beams generation_kwargs.repetition_penalty", Only("1")),
    ("generation_kwargs.presence_penalty generation_kwargs.frequency_penalty", Only("0")),
    ("generation_kwargs.eos_token_id generation_kwargs.stop_token_ids", Lacking(super::STOP_TOKENS)),
    // TRL decodes a completion's ids itself, so vLLM's options for its text change nothing.
    (
        "generation_kwargs.include_stop_str_in_output generation_kwargs.skip_special_tokens generation_kwargs.use_cache
         generation_kwargs.cache_implementation generation_kwargs.pad_token_id generation_kwargs.bos_token_id",
        NoEffect,
    ),
    ("generation_kwargs*", Only("null")),
];

const MAX_TOKENS: &str = "generation_kwargs.max_new_tokens generation_kwargs.max_tokens";

/// Whether `generation_kwargs` has a value for the option `key`, which then gives way.
pub fn overrules(translator: &Translator, key: &str) -> bool {
    match key {
        "temperature" | "top_p" | "top_k" | "min_p" => {
            translator.get(&format!("generation_kwargs.{key}")).is_some()
        }
        "max_completion_length" => translator.get(MAX_TOKENS).is_some(),
        _ => false,
    }
}
