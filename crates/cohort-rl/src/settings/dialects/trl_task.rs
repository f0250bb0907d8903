//! The data of TRL's training scripts.

use std::path::Path;

use serde_json::Value;

use super::translator::{Given, Translator};
use super::trl_rewards;
use crate::settings::{has_test_split, is_hub_data};
use crate::support::error::Result;

/// A hub data set as `ID:SUBSET:SPLIT`. Local data has neither.
pub fn data_spec(
    translator: &mut Translator,
    name: String,
    subset: Option<String>,
    split: Option<String>,
) -> String {
    let other_split = split.as_ref().filter(|split| !["train", "test"].contains(&split.as_str()));
    if let Some(part) = other_split.or(subset.as_ref()).filter(|_| Path::new(&name).is_dir()) {
        translator.note(format!(
            "{name} is a local folder, so `{part}` selects nothing in it. Give the files that you mean as \
             data.train or data.test."
        ));
    }
    if !is_hub_data(&name) || name.contains(':') {
        return name;
    }
    let spec = [name, subset.unwrap_or_default(), split.unwrap_or_default()].join(":");
    spec.trim_end_matches(':').to_owned()
}

fn split(translator: &mut Translator, name: &Given, split_option: &str) -> String {
    let text = |name| translator.get(name).map(|option| option.entry.text());
    let subset = text("dataset_config");
    let split = text(split_option);
    data_spec(translator, name.entry.text(), subset, split)
}

pub fn dataset(translator: &mut Translator, option: &Given) -> Result<()> {
    let spec = split(translator, option, "dataset_train_split");
    translator.set(option, "data.train", spec);
    Ok(())
}

/// TRL gives the model a text prompt as it is. The scripts of Open R1, which TRL's forks build on, make a
/// conversation of it. They show by what TRL lacks: a prompt's column, a system prompt, and their rewards' names.
pub fn leave_text_unwrapped(translator: &mut Translator) {
    let is_open_r1 = translator.get("dataset_prompt_column").is_some()
        || !translator.own.value("system_prompt").is_null()
        || trl_rewards::are_open_r1s(translator);
    let has_workflow = translator.own.has_own_reward() || !translator.own.value("workflow.roles").is_null();
    if !is_open_r1 && !has_workflow && translator.own.layer("data.chat").is_none() {
        translator.corrected_defaults("data.chat=false");
        translator.note(
            "as in TRL, only prompts that are lists of messages go through the chat template. For text prompts \
             too, add data.chat=true.",
        );
    }
}

/// Evaluation is on the test split of the same data set.
pub fn evaluation(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_off = |option: &Given| option.is("no") || option.is("false");
    let switches =
        ["eval_strategy evaluation_strategy", "do_eval"].into_iter().filter_map(|name| translator.get(name));
    // The later layer decides, and within a layer the strategy does.
    if switches.rev().max_by_key(|switch| switch.layer).is_none_or(|last| last.entry.key != option.entry.key)
    {
        return Ok(());
    }
    if is_off(option) {
        translator.imply(option, "data.test", Value::Null);
    } else if let (Some(name), None) = (translator.get("dataset_name"), translator.get("eval_dataset_names"))
    {
        let spec = split(translator, &name, "dataset_test_split");
        if is_hub_data(&spec) || has_test_split(&spec) {
            translator.imply(&Given { layer: option.layer, ..name }, "data.test", spec);
        } else if translator.own.layer("data.test").is_none() {
            translator.note(format!(
                "{} has no test split, so nothing is evaluated. Add data.test=FILE or data.holdout=0.1.",
                name.entry
            ));
        }
    }
    Ok(())
}

pub fn test_sets(translator: &mut Translator, option: &Given) -> Result<()> {
    match &option.items()[..] {
        [name] if name == "math500" => translator.imply(option, "data.test", "HuggingFaceH4/MATH-500"),
        _ => translator.lack(option, "only math500 is known by name; give one data set as data.test"),
    }
    Ok(())
}
