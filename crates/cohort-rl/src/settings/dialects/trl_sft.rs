//! TRL's `SFTConfig`: the options that it adds to those of GRPO, and those that it reads otherwise.

use super::rule::Rule::*;
use super::rule::{self, Table};
use super::translator::{Given, Translator};
use super::{trl_task, trl_trainer};
use crate::settings::{Entry, Merged, WarmStart};
use crate::support::error::Result;

/// Options that need supervised steps. `max_seq_length` is the name in older versions.
pub const RULES: Table = &[
    ("max_length max_seq_length", Nullable(max_length)),
    ("truncation_mode", If(|translator| !packs(translator), &Only("keep_start"))),
    ("packing", Optional("sft.pack")),
    ("packing_strategy", If(packs, &OneOf(&[("bfd", ""), ("ffd", "")]))),
    ("assistant_only_loss completion_only_loss", With(trained_tokens)),
    ("dataset_text_field", Optional("data.text")),
    ("eos_token", With(eos_token)),
    ("dataset_kwargs.skip_prepare_dataset", With(skip_prepare_dataset)),
    // Only older versions of TRL read them.
    ("dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token", NoEffect),
    (
        "dataset_kwargs*",
        Lacking("leave it out; special tokens are those of the chat template or the tokenizer"),
    ),
];

/// Options that only `SFTConfig` has, but that mean the same under any algorithm.
pub const GENERAL_RULES: Table = &[
    ("chat_template_path", Optional("chat_template")),
    // Nothing is padded, and `eval_loss` is a mean over tokens, however they are packed.
    ("pad_token padding_free eval_packing activation_offloading num_of_sequences chars_per_token", NoEffect),
];

/// These take the place of GRPO's rules for the same options.
pub const READINGS: Table = &[
    ("loss_type", With(loss_type)),
    ("beta", trl_trainer::OF_RL),
    // The sampler shuffles each epoch anyway.
    ("shuffle_dataset", NoEffect),
    ("dataset_streaming", With(streaming)),
    (
        "train_sampling_strategy",
        OneOf(&[
            ("random", "data.shuffle=true"),
            ("sequential", "data.shuffle=false"),
            ("group_by_length", "data.shuffle=true"),
        ]),
    ),
    ("average_tokens_across_devices", If(has_several_devices, &Only("true"))),
    ("metric_for_best_model", If(keeps_best, &OneOf(&[("loss", ""), ("eval_loss", "")]))),
    ("greater_is_better", If(keeps_best, &Only("false"))),
];

const LOSSES: [&str; 3] = ["nll", "chunked_nll", "dft"];

pub fn defaults(translator: &mut Translator) {
    translator.defaults("sft.loss_on=completions sft.max_tokens=1024 sft.too_long=cut");
    trl_task::leave_text_unwrapped(translator);
}

/// Whether GRPO has no such option, or no such value of it.
pub fn shows_in(entry: &Entry) -> bool {
    let is_loss = entry.key == "loss_type" && LOSSES.contains(&entry.text().as_str());
    is_loss || [RULES, GENERAL_RULES].into_iter().any(|table| rule::find(table, &entry.key).is_some())
}

pub fn has_warm_start(own: &Merged) -> bool {
    WarmStart::FIELDS.iter().any(|field| !own.value(&format!("warm_start.{}", field.name)).is_null())
}

fn packs(translator: &Translator) -> bool {
    translator.get("packing").map_or(translator.own.value("sft.pack") == true, |packing| packing.is("true"))
}

fn has_several_devices(translator: &Translator) -> bool {
    translator.get("num_processes").is_some_and(|count| !count.is("1"))
}

pub fn keeps_best(translator: &Translator) -> bool {
    translator.has("load_best_model_at_end", "true") || translator.has("save_strategy", "best")
}

/// Null lifts the limit.
fn max_length(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "sft.max_tokens");
    if translator.own.layer("sft.too_long").is_none() {
        translator.imply(option, "sft.too_long", "cut");
    }
    Ok(())
}

fn trained_tokens(translator: &mut Translator, option: &Given) -> Result<()> {
    option.switch()?;
    let tokens = if translator.has("assistant_only_loss", "true") {
        "replies"
    } else if translator.has("completion_only_loss", "false") {
        "all"
    } else {
        "completions"
    };
    translator.set(option, "sft.loss_on", tokens);
    Ok(())
}

fn eos_token(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.note(format!(
        "{} is not read. The token that ends a turn in the chat template becomes an end token of the model, and is \
         saved in generation_config.json. Plain text ends with the model's own end token.",
        option.entry
    ));
    Ok(())
}

fn skip_prepare_dataset(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.switch()? {
        translator.lack(option, "Cohort tokenises the data itself; leave it out, and give messages or text");
    } else {
        translator.ignore(option);
    }
    Ok(())
}

fn loss_type(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_set_aside = trl_trainer::precedes_preset(translator, option) && !shows_in(&option.entry);
    if is_set_aside || option.is("nll") || option.is("chunked_nll") {
        translator.ignore(option);
    } else {
        translator.lack(option, "only nll works in supervised steps");
    }
    Ok(())
}

/// A stream has no sampler, so it keeps its order unless `shuffle_dataset` is on.
fn streaming(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.switch()? && !translator.has("shuffle_dataset", "true") {
        translator.imply(option, "data.shuffle", false);
    } else {
        translator.ignore(option);
    }
    Ok(())
}
