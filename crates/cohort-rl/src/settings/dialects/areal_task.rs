//! AReaL's data sets, and the prompt, reward and workflow that its files leave to a script.

use std::path::Path;

use serde_json::Value;

use super::Dialect;
use super::areal::is_supervised;
use super::areal_sampling::section;
use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use super::trl_task::data_spec;
use crate::settings::{Merged, has_test_split, is_hub_data};
use crate::support::error::Result;

pub const KIND: &str = "train_dataset.type";
/// The key under which a file's `workflow: module.Class` is read, since `workflow` is a section of Cohort's.
pub const WORKFLOW: &str = "workflow.class";
const TRAIN: &str = "train_dataset.path";
const MAX_LENGTH: &str = "train_dataset.max_length";
const REWARD: &str = "reward_fn_path";
const BOXED: &str = "{{ prompt }}\nPlease put your final answer within \\boxed{}.";

pub const RULES: Table = &[
    (TRAIN, With(training_data)),
    ("valid_dataset.path", With(test_data)),
    ("valid_dataset", Nullable(no_test_data)),
    ("train_dataset.split valid_dataset.split", Read),
    (KIND, OneOf(&[("rl", ""), ("sft", "algorithm.preset=sft")])),
    ("train_dataset.batch_size", Is("rollout.prompts")),
    ("train_dataset.shuffle", Is("data.shuffle")),
    (MAX_LENGTH, With(max_length)),
    ("valid_dataset.max_length", With(test_max_length)),
    ("train_dataset.drop_last", PassedOver("false", "the last batch of an epoch is trained on even if it is smaller")),
    (REWARD, With(reward_function)),
    (WORKFLOW, With(workflow)),
    ("eval_workflow rollout.agent.agent_cls_path", With(workflow)),
    (
        "agent_builder_path agent_builder_kwargs* agent_run_args* export_style tir tir.* econfig*",
        If(|translator| !has_turns(translator), &With(of_script)),
    ),
    ("rollout.openai.turn_discount rollout.agent.turn_discount", If(has_turns, &Only("1"))),
    ("rollout.openai.export_style rollout.agent.export_style", If(has_turns, &Only("individual"))),
    ("rollout.openai.mode rollout.agent.mode", OneOf(&[("inline", ""), ("subproc", "")])),
    (
        "train_dataset.pin_memory train_dataset.num_* train_dataset.scheduling_spec* train_dataset.setup_timeout
         valid_dataset.pin_memory valid_dataset.num_* valid_dataset.scheduling_spec* valid_dataset.setup_timeout
         valid_dataset.type valid_dataset.batch_size valid_dataset.shuffle valid_dataset.drop_last",
        NoEffect,
    ),
];

/// What AReaL's scripts do with a data set.
struct Task {
    /// The words that its name may have.
    words: &'static str,
    reward: &'static str,
    /// Whether its prompts lack the request for a boxed answer.
    needs_request: bool,
    /// The recipe with the chain of roles for such a task.
    chain: &'static str,
}

static TASKS: [Task; 4] = [
    Task { words: "gsm8k", reward: "math", needs_request: true, chain: "marti_gsm8k" },
    Task { words: "amc12", reward: "choice", needs_request: true, chain: "marti_amc12" },
    Task { words: "boba torl dapo", reward: "math", needs_request: false, chain: "marti_math500" },
    Task {
        words: "math math500 aime aime24 aime25 deepscaler",
        reward: "math",
        needs_request: true,
        chain: "marti_math500",
    },
];

impl Task {
    fn named_in(name: &str) -> Option<&'static Self> {
        TASKS.iter().find(|task| mentions(name, task.words))
    }
}

/// Only a path's last two parts count, since the folders above them say little about the data.
fn mentions(path: &str, words: &str) -> bool {
    let parts = path.trim_end_matches('/').rsplit('/').take(2);
    let mut found = parts.flat_map(|part| part.split(|c: char| !c.is_ascii_alphanumeric()));
    found.any(|found| words.split(' ').any(|word| word.eq_ignore_ascii_case(found)))
}

/// Takes the reward and the prompt from the name of the data, and says what was chosen.
pub fn choose_task(translator: &mut Translator, merged: &Merged) {
    if !translator.takes_defaults_of(Dialect::Areal) {
        return;
    }
    let data = merged.entry("data.train").text();
    if is_supervised(translator) {
        // AReaL joins the question and the answer as they are.
        if translator.has(KIND, "sft") && mentions(&data, "gsm8k") {
            translator.defaults("data.chat=false");
        }
        return;
    }
    if merged.has_own_reward() {
        return;
    }
    let lacks_reward = merged.layer("reward").is_none();
    // Data that is typed on top under another name is most likely a copy of the file's.
    let of_file = || Task::named_in(&translator.get(TRAIN)?.entry.text());
    let task =
        Task::named_in(&data).or_else(|| of_file().filter(|_| translator.own.layer("reward").is_none()));
    match task {
        Some(task) if lacks_reward => {
            translator.default("reward", task.reward.into());
            let reward = task.reward;
            translator
                .note(format!("reward={reward} is inferred from the data set's name. reward= changes that."));
        }
        None if lacks_reward => {
            translator.note(
                "AReaL's files leave the reward to a script, and the data set's name does not tell it.",
            );
        }
        _ => {}
    }
    let has_own_prompt = ["system_prompt", "data.template"].iter().any(|key| merged.layer(key).is_some());
    if task.is_some_and(|task| task.needs_request) && !has_own_prompt {
        translator.default("data.template", BOXED.into());
        translator
            .note("as in AReaL, each prompt asks for a boxed answer. data.template=null leaves that out.");
    }
    if mentions(&data, "boba") {
        translator.defaults("data.answer=solutions");
    }
    if merged.value("workflow.roles").is_null() {
        let chain = task.unwrap_or(&TASKS[0]).chain;
        translator.note(format!(
            "AReaL's files leave the workflow to a script, so each prompt gets one reply. For the chain of a \
             generator, a verifier and a refiner, name its recipe too: cohort train {chain} --config FILE."
        ));
    }
}

/// The data of a section, from its `path` and its `split`.
fn spec(translator: &mut Translator, path: &Given) -> String {
    const GSM8K_SUBSET: &str = "main";
    let name = path.entry.text();
    let is_gsm8k = mentions(&name, "gsm8k");
    let subfolder = Path::new(&name).join(GSM8K_SUBSET);
    if is_gsm8k && subfolder.is_dir() {
        return subfolder.display().to_string();
    }
    let subset = (is_gsm8k && is_hub_data(&name)).then(|| GSM8K_SUBSET.to_owned());
    let split = translator.get(&path.entry.key.replace(".path", ".split")).map(|split| split.entry.text());
    data_spec(translator, name, subset, split)
}

fn training_data(translator: &mut Translator, option: &Given) -> Result<()> {
    if mentions(&option.entry.text(), "clevr geometry3k virl39k")
        && !translator.is_replaced(option, "data.train")
    {
        translator.lack(option, "its tasks have images, and Cohort gives a model only text; name other data");
    }
    let spec = spec(translator, option);
    translator.set(option, "data.train", spec);
    Ok(())
}

/// A placeholder that stands for the training data too follows the `data.train` that takes its place.
fn test_data(translator: &mut Translator, option: &Given) -> Result<()> {
    let spec = spec(translator, option);
    let is_placeholder = !is_hub_data(&spec) && !Path::new(&spec).exists();
    let is_replaced = |key| translator.is_replaced(option, key);
    let follows = is_placeholder && translator.has(TRAIN, &option.entry.text()) && is_replaced("data.train");
    if !follows || is_replaced("data.test") {
        translator.set(option, "data.test", spec);
        return Ok(());
    }
    let train = translator.own.value("data.train");
    let test = train.as_str().filter(|train| has_test_split(train));
    translator.imply(option, "data.test", test);
    translator.note(match test {
        Some(test) => format!("evaluating on the test split of {test}, since {} is not there.", option.entry),
        None => {
            format!("{} is not there. To evaluate, add data.test=FILE or data.holdout=0.1.", option.entry)
        }
    });
    Ok(())
}

fn no_test_data(translator: &mut Translator, option: &Given) -> Result<()> {
    if !option.entry.value.is_null() {
        return section(translator, option);
    }
    translator.imply(option, "data.test", Value::Null);
    Ok(())
}

fn max_length(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(
        option,
        if translator.has(KIND, "sft") { "sft.max_tokens" } else { "rollout.max_prompt_tokens" },
    );
    Ok(())
}

fn test_max_length(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_same = translator.has(MAX_LENGTH, &option.entry.text());
    let rule =
        if is_same { NoEffect } else { PassedOver("null", "test data has the limit of the training data") };
    rule.apply(translator, option)
}

fn reward_function(translator: &mut Translator, option: &Given) -> Result<()> {
    let name = option.entry.text();
    match name.strip_prefix("areal.reward.").and_then(Task::named_in) {
        _ if translator.is_replaced(option, "reward") => translator.ignore(option),
        Some(task) => translator.set(option, "reward", task.reward),
        None => {
            translator.lack(option, "Cohort calls a reward with other arguments; add reward=file.py:function")
        }
    }
    Ok(())
}

fn has_turns(translator: &Translator) -> bool {
    translator.own.has_own_reward() || !translator.own.value("workflow.roles").is_null()
}

fn workflow(translator: &mut Translator, option: &Given) -> Result<()> {
    const ONE_TURN: [&str; 2] =
        ["areal.workflow.rlvr.RLVRWorkflow", "areal.workflow.openai.math_agent.MathAgent"];
    if has_turns(translator) || ONE_TURN.iter().any(|class| option.is(class)) {
        translator.ignore(option);
        return Ok(());
    }
    of_script(translator, option)
}

fn of_script(translator: &mut Translator, option: &Given) -> Result<()> {
    let fix = "it is for a workflow in one of AReaL's scripts; leave it out, or bring that workflow as workflow.agent, \
               workflow.tools or workflow.env";
    translator.lack(option, fix);
    Ok(())
}
