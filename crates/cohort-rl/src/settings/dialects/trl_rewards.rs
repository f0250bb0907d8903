//! `reward_funcs`: the rewards that TRL's and Open R1's scripts know by name, and the options that tune them.

use serde_json::{Value, json};

use super::Dialect;
use super::translator::{Given, Translator};
use crate::support::error::Result;

/// The options of Open R1's script for its rewards, sandboxes included.
pub const OPTIONS: &str = "cosine_* repetition_n_grams repetition_max_penalty code_language max_completion_len
    soft_punish_cache code_provider ioi_provider code_eval_* parallel_code_exec_per_proc e2b_router_url morph_router_url";
const NEED_A_SANDBOX: [&str; 4] = ["code", "binary_code", "ioi_code", "cf_code"];

/// The script's option, the name of the reward that it tunes, and that reward's own option.
const TUNING: [[&str; 3]; 10] = [
    ["cosine_max_len", "cosine", "max_len"],
    ["cosine_min_value_wrong", "cosine", "min_value_wrong"],
    ["cosine_max_value_wrong", "cosine", "max_value_wrong"],
    ["cosine_min_value_correct", "cosine", "min_value_correct"],
    ["cosine_max_value_correct", "cosine", "max_value_correct"],
    ["repetition_n_grams", "repetition_penalty", "ngram_size"],
    ["repetition_max_penalty", "repetition_penalty", "max_penalty"],
    ["code_language", "code_format", "language"],
    ["max_completion_len", "soft_overlong_punishment", "max_completion_len"],
    ["soft_punish_cache", "soft_overlong_punishment", "soft_punish_cache"],
];

pub fn rewards(translator: &mut Translator, option: &Given) -> Result<()> {
    let mut rewards = option.items();
    for reward in &mut rewards {
        let Some(name) = reward.as_str() else { continue };
        if NEED_A_SANDBOX.contains(&name) {
            let fix = "give a reward of your own as file.py:function";
            translator
                .lack(option, format!("{name} runs code in a remote sandbox, which is not built in; {fix}"));
        } else if let Some(ours) = built_in(translator, name) {
            if ours == "mc_grpo_gsm8k" {
                translator.imply(option, "eval.metric", "mc_grpo_gsm8k_eval");
            }
            *reward = tuned(translator, name, ours);
        }
    }
    translator.set(option, "reward", rewards);
    Ok(())
}

/// One of [`OPTIONS`]. If it tunes a reward that is listed, [`rewards`] reads it.
pub fn option(translator: &mut Translator, option: &Given) -> Result<()> {
    let key = option.entry.key.as_str();
    if TUNING.iter().any(|&[tuner, reward, _]| tuner == key && is_listed(translator, reward)) {
        return Ok(());
    }
    if key == "max_completion_len" {
        translator
            .lack(option, "only soft_overlong_punishment reads it; did you mean max_completion_length?");
    } else {
        translator.ignore(option);
    }
    Ok(())
}

/// Whether `reward_funcs` has a name that only Open R1's script knows.
pub fn are_open_r1s(translator: &Translator) -> bool {
    let is_tuned = |[_, reward, _]: &[&str; 3]| is_listed(translator, reward);
    ["accuracy", "format", "tag_count", "reasoning_steps", "length"]
        .iter()
        .any(|name| is_listed(translator, name))
        || TUNING.iter().any(is_tuned)
}

fn is_listed(translator: &Translator, name: &str) -> bool {
    translator.get("reward_funcs").is_some_and(|rewards| rewards.items().iter().any(|given| given == name))
}

fn built_in(translator: &Translator, name: &str) -> Option<Value> {
    let overlong = |longest: u32, slope: u32| json!({"use": "trl_soft_overlong", "max_completion_len": longest, "soft_punish_cache": slope});
    let ours = match (name, translator.dialect) {
        ("accuracy", Dialect::McGrpo | Dialect::Cppo) if is_about_gsm8k(translator) => "mc_grpo_gsm8k",
        ("accuracy", Dialect::McGrpo | Dialect::Cppo) => "mc_grpo_math",
        ("accuracy" | "accuracy_reward", _) => "math",
        ("format", Dialect::McGrpo) => "mc_grpo_boxed",
        ("format", Dialect::Cppo) => "cppo_format",
        // `tag_count` shows that the prompt asks for each tag on a line of its own, which not every script's does.
        ("format", _) if is_listed(translator, "tag_count") => "open_r1_format",
        ("format", _) => "think_answer",
        ("reasoning_accuracy_reward", _) => "trl_reasoning_accuracy",
        ("think_format_reward", _) => "trl_think_format",
        ("get_soft_overlong_punishment", _) => return Some(overlong(1280, 256)),
        ("soft_overlong_punishment", _) => return Some(overlong(16384, 4096)),
        ("tag_count" | "reasoning_steps" | "cosine" | "repetition_penalty" | "length" | "code_format", _) => {
            return Some(format!("open_r1_{name}").into());
        }
        _ => return None,
    };
    Some(ours.into())
}

/// `setting`, with what the script's options say of the reward `name`.
fn tuned(translator: &Translator, name: &str, mut setting: Value) -> Value {
    for [tuner, _, key] in TUNING.into_iter().filter(|[_, reward, _]| *reward == name) {
        let Some(given) = translator.get(tuner) else { continue };
        if setting.is_string() {
            setting = json!({"use": setting});
        }
        setting[key] = given.entry.value;
    }
    setting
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
