//! Adam's constants and its other implementations, which several trainers name alike.

use super::translator::{Given, Translator};
use crate::support::error::Result;

/// AdamW, in one kernel or another.
const PLAIN: [&str; 8] = [
    "adamw",
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_torch_xla",
    "adamw_torch_npu_fused",
    "adamw_apex_fused",
    "adamw_hf",
    "_adamw",
];
/// AdamW with moments that are quantised, or paged out of the GPU, to save memory.
const FRUGAL: [&str; 11] = [
    "adamw_8bit",
    "adamw_bnb_8bit",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
    "adamw_anyprecision",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adamw8bit",
    "adamw4bit",
    "pagedadamw8bit",
    "pagedadamw32bit",
];

/// By its name in transformers, or that of its class.
pub fn implementation(translator: &mut Translator, option: &Given) -> Result<()> {
    if PLAIN.iter().any(|name| option.is(name)) {
        translator.ignore(option);
    } else if FRUGAL.iter().any(|name| option.is(name)) {
        translator.note(format!(
            "{} runs as AdamW with its moments in f32, which take 8 bytes for each trained parameter.",
            option.entry
        ));
    } else {
        translator.lack(option, "only AdamW works here");
    }
    Ok(())
}

pub fn betas(translator: &mut Translator, option: &Given) -> Result<()> {
    let [first, second] = &option.items()[..] else {
        return Err(option.entry.fault("it must be two numbers, such as [0.9,0.999]"));
    };
    translator.set(option, "optimizer.beta1", first.clone());
    translator.set(option, "optimizer.beta2", second.clone());
    Ok(())
}
