//! What a run says when it ends: how the model changed, where it is, and how to try it.

use std::path::PathBuf;

use cohort_tasks::{Prompt, Task, printable};
use serde::Serialize;
use serde_json::json;

use super::Run;
use super::recorder::{Change, Tested};
use crate::run_folder::{ADAPTER, BEST, MODEL, REPORT};
use crate::support::console::shell_word;
use crate::support::figures::{Headline, counted, percent};

const LONGEST_EXAMPLE: usize = 100;

/// How a run ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The run folder.
    pub folder: PathBuf,
    /// How many steps it has taken.
    pub steps: usize,
    /// From 0 to 1 in the last evaluation, if accuracy was measured.
    pub accuracy: Option<f64>,
    /// The mean in the last evaluation, if there was one.
    pub reward: Option<f64>,
    /// Per token in the last evaluation, if that was of examples.
    pub loss: Option<f64>,
    /// The folder of the trained model.
    pub model: PathBuf,
    /// That of the adapter, if the run trained one.
    pub adapter: Option<PathBuf>,
    /// That of the model with the best evaluation, if the run kept it.
    pub best: Option<PathBuf>,
}

pub(super) fn outcome(run: &Run) -> Outcome {
    let latest = run.state.evaluations.latest;
    let folder = &run.settings.output;
    Outcome {
        folder: folder.clone(),
        steps: run.state.steps,
        accuracy: latest.and_then(|latest| latest.figures.accuracy),
        reward: latest.and_then(|latest| latest.figures.reward),
        loss: latest.and_then(|latest| latest.figures.loss),
        model: folder.join(MODEL),
        adapter: run.engine.config().adapter.as_ref().map(|_| folder.join(ADAPTER)),
        best: run.state.evaluations.best.map(|_| folder.join(BEST)),
    }
}

/// An input line for `cohort generate`: one of the run's own prompts, if any fits on a command line.
pub fn example<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> String {
    let short = tasks.into_iter().find_map(|task| match &task.prompt {
        Prompt::Text(text)
            if (1..=LONGEST_EXAMPLE).contains(&text.len()) && !text.contains(char::is_control) =>
        {
            Some(text)
        }
        _ => None,
    });
    json!({"prompt": short.map_or("Your question", String::as_str)}).to_string()
}

pub(super) fn text(run: &Run, example: &str) -> String {
    let path = |name: &str| run.settings.output.join(name).display().to_string();
    let mut lines = vec![format!("Trained for {}.", counted(run.state.steps, "step"))];
    let history = &run.state.evaluations;
    if let Some((first, latest)) = history.first.zip(history.latest) {
        for figure in FIGURES {
            let overall = figure.describe(&Change { first, latest }, history.warmed);
            lines.extend(overall.map(|text| format!("{:14} {text}", figure.label)));
            let of_set = |(name, change)| Some(format!("  {name}: {}", figure.describe(change, None)?));
            lines.extend(history.sets.iter().filter_map(of_set));
        }
    }
    lines.push(format!("Time:          {}", run.state.seconds));
    lines.push(format!("Report:        {}", path(REPORT)));
    lines.push(format!("Model:         {}", path(MODEL)));
    let has_adapter = run.engine.config().adapter.is_some();
    lines.extend(has_adapter.then(|| format!("Adapter:       {}", path(ADAPTER))));
    if let Some(best) = history.best {
        let step = best.step;
        let headline = best.figures;
        lines.push(format!("Best model:    {} (step {step}: {headline})", path(BEST)));
    }
    let folder = shell_word(&run.settings.output.display().to_string());
    lines.push(if run.settings.workflow.is_single() {
        format!(
            "Try it:\n  printf '%s\\n' {} | cohort generate {folder} rollout.temperature=0\n",
            shell_word(example)
        )
    } else {
        format!("Offer it to OpenAI clients:\n  cohort serve {folder}\n")
    });
    printable(&lines.join("\n"))
}

/// One line of the summary.
struct Figure {
    label: &'static str,
    text: fn(Headline) -> Option<String>,
    counts_tasks: bool,
}

const FIGURES: [Figure; 4] = [
    Figure { label: "Test accuracy:", text: |all| all.accuracy.map(percent), counts_tasks: true },
    Figure { label: "Test reward:", text: |all| all.reward.map(thousandths), counts_tasks: false },
    Figure { label: "Test loss:", text: |all| all.loss.map(thousandths), counts_tasks: false },
    Figure { label: "KL to teacher:", text: |all| all.teacher_kl.map(thousandths), counts_tasks: false },
];

impl Figure {
    fn describe(&self, Change { first, latest }: &Change, warmed: Option<Tested>) -> Option<String> {
        let [before, after] = [first, latest].map(|tested| (self.text)(tested.figures));
        let warmed = warmed.and_then(|warmed| (self.text)(warmed.figures));
        let between = warmed.map_or_else(String::new, |warmed| format!("{warmed} after the warm start, "));
        let tasks =
            if self.counts_tasks { format!(" ({})", counted(latest.count, "task")) } else { String::new() };
        Some(format!("{} before, {between}{} after{tasks}", before?, after?))
    }
}

fn thousandths(value: f64) -> String {
    format!("{value:.3}")
}
