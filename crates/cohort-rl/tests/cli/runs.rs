//! Short training runs of a tiny random model, and what they leave.

use serde_json::{Value, json};

use crate::support::{Output, Scratch, model};

/// Chance decides both patterns for a random model, so that groups have rewards on up to four levels.
pub const REWARD: &str = "reward=[{use: regex, pattern: '[a-h]', name: early}, \
                          {use: regex, pattern: '[A-Z]', name: capital, weight: 0.5}]";

/// A folder with `train.jsonl` and `test.jsonl`.
pub fn workspace(train: usize, test: usize) -> Scratch {
    let rows = |count: usize| -> String {
        let row = |i| json!({"question": format!("{i}+1?"), "answer": i % 3, "parity": i % 2});
        (0..count).map(|i| format!("{}\n", row(i))).collect()
    };
    let scratch = Scratch::new();
    scratch.write("train.jsonl", rows(train));
    scratch.write("test.jsonl", rows(test));
    scratch
}

/// The words of a run of 2 steps of 3 prompts by 4 samples, followed by `settings`, which are split at spaces.
pub fn train_args(output: &str, settings: &str) -> Vec<String> {
    let usual = "data.train=train.jsonl data.chat=false rollout.prompts=3 rollout.group_size=4 \
                 rollout.max_tokens=6 optimizer.lr=1e-3 steps=2 threads=1";
    let first = ["train".to_owned(), format!("model={}", model("qwen2")), format!("output={output}")];
    let length_is_given = settings.contains("epochs=");
    let usual = usual.split_whitespace().filter(|word| !(length_is_given && word.starts_with("steps=")));
    let rest = [REWARD].into_iter().chain(usual).chain(settings.split_whitespace());
    first.into_iter().chain(rest.map(str::to_owned)).collect()
}

impl Scratch {
    pub fn try_train(&self, output: &str, settings: &str) -> Output {
        self.try_train_with(output, settings, &[])
    }

    /// `words` may hold spaces.
    pub fn try_train_with(&self, output: &str, settings: &str, words: &[&str]) -> Output {
        let args = train_args(output, settings);
        self.run(&args.iter().map(String::as_str).chain(words.iter().copied()).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn train(&self, output: &str, settings: &str) -> Run {
        self.try_train(output, settings).ok();
        self.finished(output)
    }

    pub fn finished(&self, output: &str) -> Run {
        let lines = self.lines(&format!("{output}/metrics.jsonl"));
        let (evaluations, steps) = lines.into_iter().partition(|line| line.get("eval_count").is_some());
        let rollouts = format!("{output}/rollouts.jsonl");
        Run {
            steps,
            evaluations,
            rollouts: if self.path(&rollouts).exists() { self.lines(&rollouts) } else { Vec::new() },
            weights: self.read(&format!("{output}/model/model.safetensors")),
        }
    }

    /// The setting for a command that gives 1 where its line of input holds `text`, and 0 elsewhere.
    pub fn reward_for(&self, text: &str) -> &'static str {
        let cases = format!("*'{text}'*) echo 1 ;; *) echo 0 ;;");
        self.write("reward.sh", format!("while read -r line; do case \"$line\" in {cases} esac; done"));
        "reward={command: [sh, reward.sh]}"
    }

    /// What `cohort score` gives the turns of `rollouts` under the model in `folder`.
    pub fn logprobs(&self, folder: &str, settings: &str, rollouts: &[&Value]) -> Vec<Value> {
        let model = format!("model={folder}");
        let args: Vec<&str> = ["score", &model].into_iter().chain(settings.split_whitespace()).collect();
        let input: String = rollouts.iter().map(|line| format!("{line}\n")).collect();
        column(&self.pipe(&args, input).ok().lines(), "logprobs")
    }
}

pub struct Run {
    pub steps: Vec<Value>,
    pub evaluations: Vec<Value>,
    pub rollouts: Vec<Value>,
    /// The bytes of the saved model.
    pub weights: Vec<u8>,
}

impl Run {
    pub fn metric(&self, name: &str) -> Vec<f64> {
        numbers(&self.steps, name)
    }

    pub fn rollouts_of(&self, step: usize) -> Vec<&Value> {
        self.rollouts.iter().filter(|line| line["step"] == step).collect()
    }

    /// A step's rollouts, task by task.
    pub fn groups_of(&self, step: usize) -> Vec<Vec<&Value>> {
        self.rollouts_of(step).chunk_by(|a, b| a["task"] == b["task"]).map(<[_]>::to_vec).collect()
    }
}

pub fn column<'a>(lines: impl IntoIterator<Item = &'a Value>, name: &str) -> Vec<Value> {
    lines.into_iter().map(|line| line[name].clone()).collect()
}

#[track_caller]
pub fn numbers<'a>(lines: impl IntoIterator<Item = &'a Value>, name: &str) -> Vec<f64> {
    let number = |line: &Value| line[name].as_f64().unwrap_or_else(|| panic!("no number {name} in {line}"));
    lines.into_iter().map(number).collect()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * b.abs().max(1.0);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} {expected:?}"
    );
}
