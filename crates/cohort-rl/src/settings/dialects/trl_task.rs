//! The data and rewards of TRL's training scripts.

use std::path::Path;

use serde_json::Value;

use super::Dialect;
use super::translator::{Given, Translator};
use crate::settings::{has_test_split, is_hub_data};
use crate::support::error::Result;

/// Rewards of TRL and Open R1 that we lack. Our `length` is another function.
const ABSENT_REWARDS: &[&str] = &[
    "reasoning_accuracy_reward",
    "soft_overlong_punishment",
    "think_format_reward",
    "get_soft_overlong_punishment",
    "tag_count",
    "reasoning_steps",
    "cosine",
    "repetition_penalty",
    "length",
    "code",
    "code_format",
    "binary_code",
    "ioi_code",
    "cf_code",
];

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
    let rewards = translator.get("reward_funcs").map_or_else(Vec::new, |rewards| rewards.items());
    let is_open_r1 = translator.get("dataset_prompt_column").is_some()
        || !translator.own.value("system_prompt").is_null()
        || rewards.iter().any(|name| name == "accuracy" || name == "format");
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

pub fn rewards(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_fork = matches!(translator.dialect, Dialect::McGrpo | Dialect::Cppo);
    let is_gsm8k = is_fork && is_about_gsm8k(translator);
    let mut rewards = option.items();
    for reward in &mut rewards {
        let ours = match (reward.as_str().unwrap_or_default(), translator.dialect) {
            ("accuracy", _) if is_gsm8k => "mc_grpo_gsm8k",
            ("accuracy", _) if is_fork => "mc_grpo_math",
            ("accuracy" | "accuracy_reward", _) => "math",
            ("format", Dialect::McGrpo) => "mc_grpo_boxed",
            ("format", Dialect::Cppo) => "cppo_format",
            ("format", _) => "think_answer",
            (name, _) if ABSENT_REWARDS.contains(&name) => {
                translator.lack(option, format!("{name} is not built in; give it as file.py:function"));
                continue;
            }
            _ => continue,
        };
        if ours == "mc_grpo_gsm8k" {
            translator.imply(option, "eval.metric", "mc_grpo_gsm8k_eval");
        }
        *reward = ours.into();
    }
    translator.set(option, "reward", rewards);
    Ok(())
}

/// The forks have one script for GSM8K and one for MATH, each with its own `accuracy`. The last name of a
/// data set that mentions either tells which was meant; a local copy's name may not.
fn is_about_gsm8k(translator: &Translator) -> bool {
    let tells = |option: &Given| {
        let name = option.entry.text().to_lowercase();
        (name.contains("gsm") || name.contains("math")).then(|| name.rfind("gsm") > name.rfind("math"))
    };
    translator.history("dataset_name").find_map(tells).unwrap_or(false)
}
