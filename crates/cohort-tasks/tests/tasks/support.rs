use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use cohort_tasks::*;
use serde_json::{Value, json};

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }
}

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A file or folder among the public data sets.
pub fn shared(name: &str) -> PathBuf {
    root().join(std::env::var("COHORT_SHARED").unwrap_or("../shared".into())).join("data").join(name)
}

pub fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files").join(name)
}

pub fn model(name: &str) -> PathBuf {
    root().join("fixtures/models").join(name)
}

pub fn load_path(path: &Path, options: &DataOptions) -> Result<Dataset> {
    Dataset::load(&Source::local(path.to_str().unwrap(), Split::Train)?.unwrap(), options)
}

pub fn load_with(name: &str, content: impl AsRef<[u8]>, options: &DataOptions) -> Result<Dataset> {
    load_path(&Folder::new().write(name, content), options)
}

pub fn load(name: &str, content: impl AsRef<[u8]>) -> Result<Dataset> {
    load_with(name, content, &DataOptions::default())
}

/// Each task's prompt and answer.
pub fn pairs(dataset: Result<Dataset>) -> Value {
    dataset.unwrap().tasks.iter().map(|task| json!([task.prompt, task.answer])).collect()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("accepted, where {parts:?} was expected") };
    assert!(error.is_input());
    assert_mentions(&error.to_string(), parts);
}

pub fn options() -> RewardOptions {
    RewardOptions { timeout: Duration::from_secs(60), workers: 1, concurrency: 128, retries: 0, python: None }
}

pub fn start_with(settings: &[Value], options: &RewardOptions) -> Result<Rewards> {
    let specs = settings.iter().map(RewardSpec::parse).collect::<Result<Vec<_>>>()?;
    Rewards::start(&specs, options)
}

pub fn start_with_timeout(settings: &[Value], seconds: f64) -> Result<Rewards> {
    start_with(settings, &RewardOptions { timeout: Duration::from_secs_f64(seconds), ..options() })
}

pub fn start(settings: &[Value]) -> Result<Rewards> {
    start_with(settings, &options())
}

/// Completions of one task, each with a token for every word.
pub fn group(row: Value, completions: &[&str]) -> Group {
    let task = load("row.jsonl", row.to_string()).unwrap().tasks.remove(0);
    let episode = |(sample, text): (usize, &&str)| {
        let turn = Turn {
            version: 0,
            feedback: Default::default(),
            role: Role::default(),
            prompt_ids: vec![1],
            completion_ids: (0..text.split_whitespace().count() as u32).collect(),
            logprobs: Vec::new(),
            text: text.to_string(),
            opening: String::new(),
            finish: Finish::Stop,
        };
        Episode::new(sample, vec![turn])
    };
    Group::new(task, completions.iter().enumerate().map(episode).collect())
}

pub fn replies(completions: &[&str]) -> Group {
    group(json!({"question": "Six times seven?", "answer": "42"}), completions)
}

pub fn collect(rewards: &mut Rewards) -> Vec<Score> {
    let deadline = Instant::now() + Duration::from_secs(30);
    let groups = rewards.collect(|| Instant::now() > deadline).unwrap().expect("the rewards hang");
    groups.into_iter().flat_map(|group| group.episodes).map(|episode| episode.score).collect()
}

pub fn scores(rewards: &mut Rewards, group: Group) -> Vec<Score> {
    rewards.submit(vec![group]);
    collect(rewards)
}

/// What the first reward gave each episode.
pub fn values(rewards: &mut Rewards, group: Group) -> Vec<Option<f64>> {
    scores(rewards, group).iter().map(first_value).collect()
}

pub fn first_value(score: &Score) -> Option<f64> {
    score.parts[0].outcome.value()
}

/// Waits for `condition`, far longer than it should ever take.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    for _ in 0..1500 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    panic!("it never happened");
}

/// A zombie has ended, whether or not anything has reaped it.
pub fn is_running(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    !matches!(state.trim_ascii().first(), None | Some(b'Z'))
}
