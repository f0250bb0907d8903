//! The settings that follow from others, and the ones that a command cannot do without.

use std::path::Path;

use cohort_tasks::RewardSpec;
use serde_json::Value;

use super::arguments::Purpose;
use super::layer::{Entry, Layer, Source};
use super::merge::Merged;
use super::record::SUPERVISED_LR;
use super::{paths, schema};
use crate::support::error::{Error, Result};

const GROUP_BY: &str = "algorithm.group_by";
const UNIT: &str = "algorithm.unit";
/// The presets that are defined by comparing turns.
const BY_TURN: [&str; 4] = ["step_grpo", "gigpo", "dr_mas", "marti"];
const TEACHER_COEF: &str = "algorithm.teacher_coef";
const WEIGHTS: &str = "algorithm.reward_weights";

impl Merged {
    pub(super) fn complete(
        &mut self,
        layers: &[Layer],
        purpose: Purpose,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        if self.is_unset("steps") && self.is_unset("epochs") {
            self.derive("epochs", 1.0.into(), Source::Default);
        }
        if self.is_unset("output") {
            self.derive("output", paths::fresh_output(&run_name(layers)), "a fresh folder");
        }
        let may_make_tasks = !(self.is_unset("workflow.env") && self.is_unset("workflow.tools"));
        if may_make_tasks && self.is_unset("data.train") && self.is_unset("data.test") {
            let data =
                if self.value("workflow.env") == "alfworld" { "builtin:alfworld" } else { "builtin:seeds" };
            self.derive("data.train", data.into(), "the environment's own tasks");
            if self.layer("data.test").is_none() {
                self.derive("data.test", data.into(), "the environment's own tasks");
            }
        }
        if self.takes_supervised_lr() {
            self.derive("optimizer.lr", SUPERVISED_LR.into(), "the default of supervised steps");
        }
        if purpose.trains() {
            self.refuse_what_has_no_effect()?;
            self.follow_local_data(notes);
            self.settle_best_model(notes)?;
        }
        let has_roles = !(self.is_unset("workflow.roles") && self.is_unset("workflow.agent"));
        if has_roles && self.layer(GROUP_BY).is_none() && self.value(GROUP_BY) == "prompt" {
            self.derive(GROUP_BY, "prompt_role".into(), "a role is compared only with itself");
        }
        self.settle_tools()?;
        self.drop_what_is_null(layers)?;
        self.drop_stale_weights(notes);
        self.choose_metric(layers);
        self.require(purpose)
    }

    /// A model that uses tools takes more turns in some episodes than in others, which should not weigh more for it.
    fn settle_tools(&mut self) -> Result<()> {
        if self.is_unset("workflow.tools") {
            let limit = self.entry("workflow.max_tokens");
            let fix = "it needs workflow.tools; rollout.max_tokens limits each reply";
            return if limit.value.is_null() { Ok(()) } else { Err(limit.fault(fix)) };
        }
        let keeps_episodes_whole =
            ["all", "mixed_groups"].iter().any(|select| self.value("algorithm.select") == *select);
        if self.layer(UNIT).is_none() && keeps_episodes_whole && !BY_TURN.contains(&self.preset().name) {
            self.derive(UNIT, "episode".into(), "an episode with tools is one sample");
        }
        Ok(())
    }

    fn is_unset(&self, key: &str) -> bool {
        let value = self.value(key);
        value.is_null() || value.as_array().is_some_and(Vec::is_empty)
    }

    pub fn is_supervised(&self) -> bool {
        self.value("algorithm.objective") == "nll"
    }

    fn takes_supervised_lr(&self) -> bool {
        self.is_supervised() && self.layer("optimizer.lr").is_none()
    }

    /// What `optimizer.lr` is once the settings are complete.
    pub fn peak_lr(&self) -> f64 {
        let given = self.value("optimizer.lr").as_f64();
        given.filter(|_| !self.takes_supervised_lr()).unwrap_or(SUPERVISED_LR)
    }

    fn needs_teacher(&self) -> bool {
        self.value(TEACHER_COEF) != 0.0
    }

    /// Each of these would leave the user believing that the run learns from something that it never reads.
    fn refuse_what_has_no_effect(&self) -> Result<()> {
        let given = |section| self.given(section).find(|entry| !entry.value.is_null());
        let warm_start = given("warm_start");
        if let Some(entry) = warm_start.filter(|_| self.is_supervised()) {
            return Err(
                entry.fault("a warm start comes before RL, and algorithm=sft has none; add warm_start=null")
            );
        }
        if let Some(entry) = given("teacher").filter(|_| !self.needs_teacher()) {
            return Err(entry.fault(
                "the algorithm does not use it; add algorithm=distill, algorithm.teacher_coef=0.1 to keep the rewards too, or teacher=null",
            ));
        }
        let is_changed =
            |entry: &&Entry| schema::find(&entry.key).is_some_and(|known| known.default != entry.value);
        let for_examples =
            ["sft", "data.completion", "data.text"].map(|section| self.given(section).find(is_changed));
        match for_examples.into_iter().flatten().find(|entry| entry.origin.source == Source::CommandLine) {
            Some(entry) if !self.is_supervised() && warm_start.is_none() => {
                Err(entry.fault("only supervised steps read it; add algorithm=sft, or warm_start.steps=N"))
            }
            _ => Ok(()),
        }
    }

    /// A hub test set that came with a recipe's data does not go with the user's own files.
    fn follow_local_data(&mut self, notes: &mut Vec<String>) {
        let train = self.entry("data.train");
        let test = self.entry("data.test");
        let came_along = matches!(test.origin.source, Source::Recipe(_)) || test.origin.written.is_some();
        let all = |specs: &Value, holds: fn(&str) -> bool| {
            let specs = specs.as_array().map_or(std::slice::from_ref(specs), Vec::as_slice);
            specs.iter().all(|spec| spec.as_str().is_some_and(holds))
        };
        let is_on_hub = |specs: &Value| all(specs, paths::is_fetched_data);
        let is_replaced = self.layer("data.train") > self.layer("data.test") && !train.value.is_null();
        if !(came_along && is_replaced && is_on_hub(&test.value) && !is_on_hub(&train.value)) {
            return;
        }
        if all(&train.value, paths::has_test_split) {
            notes.push(format!("note: evaluating on the test split of {}, not on {test}.", train.text()));
            self.derive("data.test", train.value, "the test split of data.train");
        } else {
            notes.push(format!(
                "note: data.train is local, so {test} is left out and nothing is evaluated. To evaluate, add \
                 data.test=FILE or data.holdout=0.1."
            ));
            self.derive("data.test", Value::Null, "left out, since data.train is local");
        }
    }

    /// Weights belong to the list of rewards that they were given with.
    fn drop_stale_weights(&mut self, notes: &mut Vec<String>) {
        let weights = self.entry(WEIGHTS);
        let reward = self.entry("reward");
        let (Some(list), Some(rewards)) = (weights.value.as_array(), reward.value.as_array()) else { return };
        if self.layer("reward") > self.layer(WEIGHTS) && list.len() != rewards.len() {
            notes.push(format!("note: {weights} is left out, since it does not fit {reward}."));
            self.derive(WEIGHTS, Value::Null, "left out, since the rewards were replaced");
        }
    }

    /// Accuracy goes by the latest word on what a right answer is: `eval.metric`, or an answer check among
    /// the rewards. So a reward of the user's own still leaves the recipe's check for evaluation.
    fn choose_metric(&mut self, layers: &[Layer]) {
        let metric = self.entry("eval.metric");
        if !metric.value.is_null() && metric.origin.written.is_none() && metric.origin.source.is_users_own() {
            return;
        }
        let later_layers = &layers[self.layer("eval.metric").map_or(0, |layer| layer + 1)..];
        let rewards =
            later_layers.iter().flat_map(|layer| &layer.entries).filter(|entry| entry.key == "reward");
        let found = rewards.rev().find_map(|entry| {
            let list = entry.value.as_array().map_or(std::slice::from_ref(&entry.value), Vec::as_slice);
            let check = list.iter().find_map(|reward| RewardSpec::parse(reward).ok()?.default_metric())?;
            Some((check, format!("the answer check in reward ({})", entry.origin.source)))
        });
        if let Some((check, reason)) = found {
            self.derive("eval.metric", check, reason);
        }
    }

    fn require(&self, purpose: Purpose) -> Result<()> {
        let needs_train = purpose.trains() || purpose == Purpose::Eval && !self.is_unset("data.holdout");
        let no_reward = match purpose {
            _ if self.has_own_reward() || self.is_supervised() => false,
            _ if self.value("algorithm.reward_coef") == 0.0
                && (purpose.trains() || !self.is_unset("teacher")) =>
            {
                false
            }
            Purpose::Train => self.is_unset("reward"),
            Purpose::Eval => self.is_unset("reward") && self.is_unset("eval.metric"),
            Purpose::TrainWithOwnReward | Purpose::Inference => false,
        };
        let needs = [
            (self.is_unset("model"), "model=HUB_ID_OR_FOLDER"),
            (
                purpose.trains() && self.needs_teacher() && self.is_unset("teacher"),
                "teacher=HUB_ID_OR_FOLDER",
            ),
            (needs_train && self.is_unset("data.train"), "data.train=FILE"),
            (purpose == Purpose::Eval && !self.has_test_data(), "data.test=FILE"),
            (no_reward, "reward=number (or math, choice, file.py:function)"),
        ];
        let missing: Vec<_> =
            needs.into_iter().filter_map(|(is_missing, fix)| is_missing.then_some(fix)).collect();
        if !missing.is_empty() {
            let recipes = if purpose == Purpose::Inference {
                ""
            } else {
                "\nA recipe gives them all at once: `cohort recipes` lists the built-in ones."
            };
            let supervised = if no_reward && purpose.trains() {
                "\nTo learn the data's own replies instead, add algorithm=sft, which needs no reward."
            } else {
                ""
            };
            return Err(Error::input(format!(
                "settings are missing: add {}{recipes}{supervised}",
                missing.join(", and ")
            )));
        }
        Ok(())
    }

    /// Whether an environment or an agent gives the reward. Whether tools do shows only once they are loaded.
    pub fn has_own_reward(&self) -> bool {
        !(self.is_unset("workflow.env") && self.is_unset("workflow.agent") && self.is_unset("workflow.tools"))
    }

    fn has_test_data(&self) -> bool {
        !(self.is_unset("data.test") && self.is_unset("data.holdout"))
    }

    fn settle_best_model(&mut self, notes: &mut Vec<String>) -> Result<()> {
        let best = self.entry("save.best");
        if self.has_test_data() || best.value == false {
            return Ok(());
        }
        if best.origin.written.is_none() && best.origin.source.is_users_own() {
            let test = self.entry("data.test");
            return Err(best.fault(format!("it needs test data, but {test}; add data.test or data.holdout")));
        }
        notes.push(format!("note: {best} is turned off, since there is no test data."));
        self.derive("save.best", false.into(), "there is no test data");
        Ok(())
    }
}

/// The name of the last recipe or file.
fn run_name(layers: &[Layer]) -> String {
    let name = layers.iter().rev().find_map(|layer| match &layer.source {
        Source::Recipe(name) => Path::new(name).file_name(),
        Source::File(path) => path.file_stem().filter(|&stem| stem != "config"),
        _ => None,
    });
    name.map_or("run".into(), |name| name.to_string_lossy().into_owned())
}
