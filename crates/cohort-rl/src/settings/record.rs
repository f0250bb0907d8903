//! Every setting, defined once: its help, name, type, default (as typed on a command line) and range.
//! The pipeline's settings are `cohort_algo`'s, and join these under `algorithm`.

use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use cohort_engine::{AdamW, TARGETS};
use cohort_tasks::{
    AgentSpec, Chain, EnvSpec, LossOn, Room, TooLong, ToolsSpec, WorkerLimit, WorkflowOptions, WorkflowSpec,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::interval::{Interval, part_of};
use super::kind::Kind::{self, *};
use super::kind::Range;
use super::schema::{Field, record};

const COUNT: Kind = Whole(1, 1_000_000_000);
const COUNT_OR_ZERO: Kind = Whole(0, 1_000_000_000);
const TOKENS: Kind = Whole(1, 10_000_000);
const TEMPERATURE: Kind = Number(Range::at_least(0.0).to(100.0));
const DECAY: Kind = Number(Range::at_least(0.0).below(1.0));
const SHARE: Kind = Number(Range::at_least(0.0).to(1.0));
/// The default of supervised steps, for which RL's is far too low.
pub(super) const SUPERVISED_LR: f64 = 2e-5;

record! {
    /// What a command was asked to do: resolved, validated and typed.
    pub struct Settings {
        /// A hub id, a folder in Hugging Face layout, a run's folder or a checkpoint.
        model: String = "null", Location;
        /// `random` starts from random weights, drawn from `seed`, and takes only the config and the tokenizer of `model`.
        init: Init = "pretrained", Choice(&["pretrained", "random"]);
        /// For a model with LongRoPE: always use the long-sequence factors, which allows its whole context.
        long_rope: bool = "false", Switch;
        /// `nf4` holds frozen weights in 4 bits: a LoRA base, a teacher, or a model that only generates.
        quantize: Option<Quantize> = "null", Choice(&["nf4"]);
        /// A checkpoint to branch off, with its weights, its optimiser and its position in the data.
        from: Option<PathBuf> = "null", Location;
        /// The model to distil, in the same forms as `model`. It must have the same vocabulary.
        teacher: Option<String> = "null", Location;
        data: Data = "", Section(Data::FIELDS);
        /// The system message for prompts that have none. Unset: the chat template's default.
        system_prompt: Option<String> = "null", Text;
        /// A chat template in place of the model's own: a Jinja file, its text, or another model that has one.
        chat_template: Option<String> = "null", Location;
        /// Options for the chat template, such as `enable_thinking`.
        chat_template_kwargs: Map<String, Value> = "{}", Options;
        /// Settings saved with the model that should not apply. `system_prompt=null` adds that name here, as does null for a template option.
        drop_saved: Option<Vec<String>> = "null", Texts;
        /// One reward or a list: a built-in's name, `file.py:function`, `module.function`, or a command.
        reward: Vec<Value> = "[]", Rewards;
        /// Seconds that one call of your own reward may take.
        reward_timeout: f64 = "60", Number(Range::above(0.0).to(1e6));
        /// How many completions an async reward may judge at once. A call with more than that runs alone.
        reward_concurrency: usize = "128", COUNT;
        /// How many processes run each of your own rewards. The groups are divided among them.
        reward_workers: usize = "1", Whole(1, 1024);
        /// How often Cohort retries a call of your own reward that raised or crashed.
        reward_retries: u32 = "2", Whole(0, 100);
        /// The interpreter for Python rewards, environments and agents. Unset: the one on PATH.
        python: Option<PathBuf> = "null", Program;
        workflow: Workflow = "", Section(Workflow::FIELDS);
        algorithm: cohort_algo::Settings = "", Section(&[]);
        rollout: Rollout = "", Section(Rollout::FIELDS);
        optimizer: Optimizer = "", Section(Optimizer::FIELDS);
        sft: Sft = "", Section(Sft::FIELDS);
        warm_start: WarmStart = "", Section(WarmStart::FIELDS);
        lora: Lora = "", Section(Lora::FIELDS);
        sync: Sync = "", Section(Sync::FIELDS);
        /// Length of the run in steps, not counting a warm start. It replaces `epochs`.
        steps: Option<usize> = "null", COUNT;
        /// Length of the run in passes over the training data. It replaces `steps`. With neither: 1.
        epochs: Option<f64> = "null", Number(Range::above(0.0).to(1e6));
        eval: Eval = "", Section(Eval::FIELDS);
        save: Save = "", Section(Save::FIELDS);
        /// Trackers to send metrics to: `wandb`. TensorBoard's files are always written.
        report_to: Vec<String> = "[]", Names;
        /// The run folder. Unset: a fresh one under `runs/`.
        output: PathBuf = "null", Destination;
        /// Fixes the order of the data and every random draw.
        seed: u64 = "0", Whole(0, u64::MAX);
        /// Where to compute. `auto`: an NVIDIA GPU if there is one, and else the CPU.
        device: DeviceKind = "auto", Choice(&["auto", "cpu", "cuda"]);
        /// How many GPUs of this machine share the work. Under `mpirun` or `srun`, each rank has one.
        devices: usize = "1", Whole(1, 64);
        /// The number format of the arithmetic. Master weights are always f32.
        precision: Precision = "bf16", Choice(&["bf16", "f32"]);
        /// Threads for the arithmetic on the CPU, and for checking the data. Unset: one per core, shared among a machine's ranks.
        threads: Option<usize> = "null", Whole(1, 1024);
        /// The memory budget of each rank. Unset: 85% of the machine's memory, or 95% of a GPU's free memory, which is also the most allowed there.
        memory: Option<u64> = "null", Size;
    }

    pub struct Data {
        /// Training data: files, folders, or hub data sets as `ID[:SUBSET[:SPLIT]]`.
        train: Option<Sources> = "null", Locations;
        /// Test data, in the same forms. Unset: no evaluation.
        test: Option<Sources> = "null", Locations;
        /// The share of `data.train` to split off as test data, in place of `data.test`.
        holdout: Option<f64> = "null", Number(Range::above(0.0).below(1.0));
        /// The prompt's column. Unset: found by its name.
        prompt: Option<String> = "null", Text;
        /// The gold answer's column. Unset: found by its name, if there is one.
        answer: Option<String> = "null", Text;
        /// Supervised steps: the column of the reply to learn. Unset: found by its name.
        completion: Option<String> = "null", Text;
        /// Supervised steps: the column of plain text, if the file has no replies. Unset: `text`.
        text: Option<String> = "null", Text;
        /// Whether multiple-choice answers that are not letters give the option's text or its position. `auto`: detect it.
        choice_answer: ChoiceAnswer = "auto", Choice(&["auto", "text", "from_0", "from_1"]);
        /// A Jinja template that builds the prompt from a row's columns.
        template: Option<String> = "null", Text;
        /// Whether text prompts go through the chat template. `auto`: if the model has one.
        chat: Chat = "auto", Choice(&["auto", "true", "false"]);
        /// Use only the first N rows of the training data, and of each test set.
        limit: Option<usize> = "null", COUNT;
        /// Shuffle the training data in each epoch.
        shuffle: bool = "true", Switch;
    }

    pub struct Workflow {
        /// An environment: `file.py:Class`, `alfworld`, `doors` or `doors_sparse`.
        env: Option<String> = "null", Environment;
        /// A chain of roles, each with a `name`, a `prompt` template and perhaps a `system` message.
        roles: Option<Value> = "null", Roles;
        /// An agent that calls the model through OpenAI's API: `file.py:function`, or a command.
        agent: Option<Value> = "null", Agent;
        /// Tools that the model may call: `file.py:function`, `file.py:Class`, or a list of them.
        tools: Option<Value> = "null", Tools;
        /// The most turns with an environment, tools or an agent. If an agent asks for more, its calls are refused.
        max_turns: usize = "50", Whole(1, 100_000);
        /// With tools: the most tokens in all of an episode's replies and tool results together.
        max_tokens: Option<usize> = "null", TOKENS;
        /// How many earlier turns an environment's prompt shows; `all` keeps one conversation.
        history: Value = "all", Window;
        /// Seconds that an environment, an agent or tools may take between the model's turns.
        timeout: f64 = "60", Number(Range::above(0.0).to(1e6));
        /// The most processes for an environment, an agent or tools. Unset: as many as the batch needs and the machine has room for.
        workers: Option<usize> = "null", Whole(1, 4096);
        /// How many episodes run as threads of one Python process. They share its random state, and fail if it does.
        episodes_per_worker: usize = "1", Whole(1, 1024);
    }

    pub struct Sft {
        /// Which tokens to train: the assistant's `replies`, `all` tokens, or by TRL's default rule (`completions`).
        loss_on: LossOn = "replies", Choice(&["replies", "completions", "all"]);
        /// The most tokens in an example. Unset: the model's context.
        max_tokens: Option<usize> = "null", Whole(2, 10_000_000);
        /// Whether a longer example is skipped or cut short. Cohort reports how many were.
        too_long: TooLong = "skip", Choice(&["skip", "cut"]);
        /// Join examples into packs of up to `sft.max_tokens`, so that `rollout.prompts` counts packs.
        pack: bool = "false", Switch;
        /// When the data is a run's `rollouts.jsonl`: train only on turns with at least this reward.
        min_reward: Option<f64> = "null", Number(Range::at_least(-1e9).to(1e9));
    }

    pub struct WarmStart {
        /// Examples to learn before RL. Unset: `data.train`. Any `warm_start` setting turns the warm start on.
        data: Option<Sources> = "null", Locations;
        /// How many supervised steps to take. Unset: one pass over the examples.
        steps: Option<usize> = "null", COUNT;
        /// The warm start's learning rate, which falls linearly to 0. Unset: 2e-5.
        lr: Option<f64> = "null", Number(Range::above(0.0).to(1.0));
    }

    pub struct Rollout {
        /// Tasks per step, or examples per supervised step.
        prompts: usize = "8", Whole(1, 1_000_000);
        /// The group size G: how many completions of each task are trained on.
        group_size: usize = "8", Whole(1, 100_000);
        /// The most tokens in a completion.
        max_tokens: usize = "256", TOKENS;
        /// A longer prompt skips its task, or fails its episode. Unset: what fits the model's context; at most 4096 for environments and agents.
        max_prompt_tokens: Option<usize> = "null", TOKENS;
        /// The sampling temperature; 0 is greedy.
        temperature: f32 = "1", TEMPERATURE;
        /// Draw only from the likeliest tokens that together have this much probability; 1 is off.
        top_p: f32 = "1", Number(Range::above(0.0).to(1.0));
        /// Draw only from this many of the likeliest tokens; 0 is off.
        top_k: usize = "0", COUNT_OR_ZERO;
        /// Draw only from tokens whose probability is at least this share of the highest; 0 is off.
        min_p: f32 = "0", SHARE;
        /// Strings that end a completion. The completion includes the string.
        stop: Vec<String> = "[]", Texts;
        /// With dynamic sampling: the most extra batches of tasks that one step may sample.
        retries: usize = "3", Whole(0, 1000);
    }

    pub struct Optimizer {
        /// AdamW's peak learning rate. Under `algorithm=sft` the default is 2e-5.
        lr: f64 = "1e-6", Number(Range::at_least(0.0).to(1.0));
        /// The learning rate after the warm-up; `linear` and `cosine` fall to `min_lr_ratio` of the peak.
        schedule: Schedule = "constant", Choice(&["constant", "linear", "cosine"]);
        /// The learning rate that `linear` and `cosine` end at, as a share of `lr`.
        min_lr_ratio: f64 = "0", SHARE;
        /// The length of the warm-up in steps. A value below 1 is a fraction of the run.
        warmup: f64 = "0", Number(Range::at_least(0.0).to(1e9));
        /// The decay rate of Adam's mean of the gradient.
        beta1: f64 = "0.9", DECAY;
        /// The decay rate of Adam's mean of the squared gradient.
        beta2: f64 = "0.999", DECAY;
        /// Adam's epsilon, which it adds to the denominator of the update.
        eps: f64 = "1e-8", Number(Range::above(0.0).to(1.0));
        /// Decoupled weight decay, on matrices only.
        weight_decay: f64 = "0", Number(Range::at_least(0.0).to(100.0));
        /// The gradient is clipped to this norm; 0 is off.
        max_grad_norm: f64 = "1", Number(Range::at_least(0.0).to(1e9));
        /// How many times the trainer goes over each batch.
        passes: usize = "1", Whole(1, 1000);
        /// Samples per update. Unset: the whole batch.
        minibatch_rows: Option<usize> = "null", COUNT;
    }

    pub struct Lora {
        /// Train an adapter of this rank, and leave the model's own weights as they are.
        rank: Option<usize> = "null", Whole(1, 4096);
        /// The adapter's output is multiplied by alpha / rank. Unset: twice the rank.
        alpha: Option<f64> = "null", Number(Range::above(0.0).to(1e6));
        /// The projections to adapt. Unset: all that the model has, but not `experts` or `router`.
        targets: Option<Vec<String>> = "null", Choices(&TARGETS);
        /// An adapter in PEFT's format, to use or to train further: a hub id or a folder.
        adapter: Option<String> = "null", Location;
    }

    pub struct Sync {
        /// The sampling weights are refreshed every N steps.
        interval: usize = "1", COUNT;
        /// The sampling weights lag by N more steps.
        offset: usize = "0", COUNT_OR_ZERO;
        /// Let unfinished rollouts continue for up to N more steps. 0: each step waits for all of its rollouts.
        max_staleness: usize = "0", Whole(0, 1_000_000);
    }

    pub struct Eval {
        /// How often to evaluate during the run. Unset: only at its start and end.
        every: Option<Interval> = "null", Every(1);
        /// Completions per test task.
        samples: usize = "1", Whole(1, 100_000);
        /// The temperature in evaluations. Unset: greedy for one sample, `rollout.temperature` for several.
        temperature: Option<f32> = "null", TEMPERATURE;
        /// The most tokens in a completion. Unset: `rollout.max_tokens`.
        max_tokens: Option<usize> = "null", TOKENS;
        /// Use only the first N tasks of each test set.
        limit: Option<usize> = "null", COUNT;
        /// The check that measures accuracy. Unset: the first built-in answer check among the rewards.
        metric: Option<Value> = "null", Reward;
        /// A column to break the results down by, such as `subject`.
        by: Option<String> = "null", Text;
        /// `cohort eval` writes a JSON line per sample to this file.
        results: Option<PathBuf> = "null", Destination;
    }

    pub struct Save {
        /// How often to write a checkpoint; 0 writes none. Unset: every 5 minutes, or less often if saving is slow.
        every: Option<Interval> = "null", Every(0);
        /// How many checkpoints to keep.
        keep: usize = "2", COUNT;
        /// Keep the model with the best evaluation in `best/`.
        best: bool = "false", Switch;
        /// Write every Nth step to `rollouts.jsonl`; 0 writes none.
        rollouts: usize = "1", COUNT_OR_ZERO;
    }
}

impl Settings {
    /// The settings under which the run's supervised steps are taken, if it has any.
    pub fn supervised(&self) -> Option<Self> {
        // The loss is of the model's own probabilities, however it is sampled afterwards.
        let mut settings = self.clone();
        settings.rollout.temperature = 1.0;
        if self.algorithm.is_supervised() {
            return Some(settings);
        }
        let WarmStart { data, steps, lr } = self.warm_start.is_wanted().then(|| self.warm_start.clone())?;
        if data.is_some() {
            settings.data = Data { train: data, holdout: None, limit: None, ..settings.data };
        }
        let optimizer = Optimizer {
            lr: lr.unwrap_or(SUPERVISED_LR),
            schedule: Schedule::Linear,
            min_lr_ratio: 0.0,
            warmup: 0.0,
            passes: 1,
            minibatch_rows: None,
            ..settings.optimizer
        };
        Some(Self { algorithm: cohort_algo::Settings::sft(), optimizer, steps, epochs: None, ..settings })
    }

    /// How many rows of the training data one draw takes.
    pub fn rows_per_draw(&self) -> usize {
        let prompts = self.rollout.prompts;
        if self.algorithm.is_supervised() { prompts } else { self.algorithm.prompts_per_batch(prompts) }
    }

    pub fn draws_per_epoch(&self, rows: usize) -> usize {
        rows.div_ceil(self.rows_per_draw())
    }

    /// `steps`, or the draws in `epochs` over that many `rows`. A step takes one draw, unless dynamic sampling takes more.
    pub fn run_length(&self, rows: usize) -> usize {
        self.steps.unwrap_or(part_of(self.draws_per_epoch(rows), self.epochs.unwrap_or(1.0)).max(1))
    }

    /// For a full batch with one row for each completion.
    pub fn updates_per_step(&self) -> usize {
        let group_size = if self.algorithm.is_supervised() { 1 } else { self.rollout.group_size };
        let rows = self.rollout.prompts * group_size;
        self.optimizer.passes
            * self.optimizer.minibatch_rows.map_or(1, |per_update| rows.div_ceil(per_update))
    }

    /// How much of that length lies behind a run that has come this far.
    pub fn length_done(&self, steps: usize, draws: usize) -> usize {
        if self.steps.is_some() { steps } else { draws }
    }

    pub fn eval_temperature(&self) -> f32 {
        self.eval.temperature.unwrap_or(if self.eval.samples == 1 { 0.0 } else { self.rollout.temperature })
    }

    pub fn eval_max_tokens(&self) -> usize {
        self.eval.max_tokens.unwrap_or(self.rollout.max_tokens)
    }

    pub fn workflow_options(&self, room: Room) -> WorkflowOptions {
        let Workflow { max_turns, max_tokens, ref history, timeout, workers, episodes_per_worker, .. } =
            self.workflow;
        WorkflowOptions {
            max_turns,
            max_tokens,
            history: history.as_u64().map(|turns| turns as usize),
            timeout: Duration::from_secs_f64(timeout),
            workers: workers.map_or(WorkerLimit::Within(room), WorkerLimit::Given),
            episodes_per_worker,
            python: self.python.clone(),
        }
    }
}

impl WarmStart {
    pub fn is_wanted(&self) -> bool {
        self.data.is_some() || self.steps.is_some() || self.lr.is_some()
    }
}

impl Sync {
    /// Whether each batch is trained on by the weights that sampled it.
    pub fn is_on_policy(&self) -> bool {
        self.max_staleness == 0 && !self.samples_ahead()
    }

    /// Whether whole batches are sampled before their step, on a fixed schedule.
    pub fn samples_ahead(&self) -> bool {
        self.interval > 1 || self.offset > 0
    }

    /// How many steps the weights have taken when they sample the batch of `step`, which counts from 1.
    pub fn sampling_version(&self, step: usize) -> usize {
        (step - 1).saturating_sub(self.offset) / self.interval * self.interval
    }
}

impl Workflow {
    pub fn is_single(&self) -> bool {
        self.env.is_none() && self.roles.is_none() && self.agent.is_none() && self.tools.is_none()
    }

    pub fn spec(&self) -> cohort_tasks::Result<WorkflowSpec> {
        match self {
            Self { env: Some(env), .. } => EnvSpec::parse(env).map(WorkflowSpec::Env),
            Self { roles: Some(roles), .. } => Chain::parse(roles).map(WorkflowSpec::Chain),
            Self { agent: Some(agent), .. } => AgentSpec::parse(agent).map(WorkflowSpec::Agent),
            Self { tools: Some(tools), .. } => ToolsSpec::parse(tools).map(WorkflowSpec::Tools),
            _ => Ok(WorkflowSpec::Single),
        }
    }
}

impl Rollout {
    /// The setting that makes every draw take the likeliest token, if one does.
    pub fn greedy_by(&self) -> Option<&'static str> {
        let causes = [
            (self.top_k == 1, "rollout.top_k"),
            (self.min_p == 1.0, "rollout.min_p"),
            (self.temperature == 0.0, "rollout.temperature"),
        ];
        causes.into_iter().find_map(|(holds, key)| holds.then_some(key))
    }
}

impl Save {
    pub fn writes_checkpoints(&self) -> bool {
        self.every != Some(Interval::Steps(0))
    }
}

impl Optimizer {
    pub fn adamw(&self, lr: f64) -> AdamW {
        let Self { beta1, beta2, eps, weight_decay, max_grad_norm, .. } = *self;
        AdamW { lr, betas: [beta1, beta2], eps, weight_decay, max_grad_norm }
    }

    /// How many of a run's `steps` the warm-up takes.
    pub fn warmup_steps(&self, steps: usize) -> usize {
        if self.warmup < 1.0 { part_of(steps, self.warmup) } else { self.warmup as usize }
    }
}

impl From<Precision> for cohort_ops::Precision {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Bf16 => Self::Bf16,
            Precision::F32 => Self::F32,
        }
    }
}

/// Where data is read from.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum Sources {
    One(String),
    Several(Vec<String>),
}

impl Deref for Sources {
    type Target = [String];

    fn deref(&self) -> &[String] {
        match self {
            Self::One(spec) => std::slice::from_ref(spec),
            Self::Several(specs) => specs,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceAnswer {
    Auto,
    Text,
    #[serde(rename = "from_0")]
    From0,
    #[serde(rename = "from_1")]
    From1,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    Pretrained,
    Random,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Nf4,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Chat {
    Auto,
    True,
    False,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Bf16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Auto,
    Cpu,
    Cuda,
}
