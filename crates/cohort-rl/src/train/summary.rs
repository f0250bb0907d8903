//! What a run says when it ends: how the model changed, where it is, and how to try it.

use std::path::PathBuf;

use cohort_tasks::{Prompt, Task, printable};
use serde_json::json;

use super::Run;
use super::recorder::Change;
use crate::run_folder::{ADAPTER, BEST, MODEL, REPORT};
use crate::support::console::shell_word;
use crate::support::figures::{counted, headline, percent};

const LONGEST_EXAMPLE: usize = 100;

/// How a run ended.
#[derive(Clone, Debug)]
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
}

pub(super) fn outcome(run: &Run) -> Outcome {
    let latest = run.state.evaluations.latest;
    Outcome {
        folder: run.settings.output.clone(),
        steps: run.state.steps,
        accuracy: latest.and_then(|latest| latest.accuracy),
        reward: latest.and_then(|latest| latest.reward),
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
        let overall = Change { first, latest };
        for (label, describe) in
            [("Test accuracy:", accuracy as fn(&Change) -> _), ("Test reward:  ", reward)]
        {
            lines.extend(describe(&overall).map(|text| format!("{label} {text}")));
            let of_set = |(name, change)| Some(format!("  {name}: {}", describe(change)?));
            lines.extend(history.sets.iter().filter_map(of_set));
        }
    }
    lines.push(format!("Report:        {}", path(REPORT)));
    lines.push(format!("Model:         {}", path(MODEL)));
    let has_adapter = run.engine.config().adapter.is_some();
    lines.extend(has_adapter.then(|| format!("Adapter:       {}", path(ADAPTER))));
    if let Some(best) = history.best {
        let step = best.step;
        let headline = headline(best.reward, best.accuracy);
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

fn accuracy(Change { first, latest }: &Change) -> Option<String> {
    let tasks = counted(latest.count, "task");
    Some(format!("{} before, {} after ({tasks})", percent(first.accuracy?), percent(latest.accuracy?)))
}

fn reward(Change { first, latest }: &Change) -> Option<String> {
    Some(format!("{:.3} before, {:.3} after", first.reward?, latest.reward?))
}
