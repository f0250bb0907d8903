//! Stop strings.

use serde_json::Value;

use crate::parrot::Parrot;
use crate::runs::workspace;
use crate::support::Scratch;

fn with_parrot() -> Scratch {
    let scratch = workspace(3, 2);
    let pieces = ["It is 5", "</ans", "wer>.", "<|cough|>", " More", " words"];
    Parrot::default().or_pieces(&pieces).special(&["<|cough|>"]).write(&scratch, "m");
    scratch
}

#[test]
fn a_completion_ends_with_the_token_that_completes_a_stop_string() {
    let scratch = with_parrot();
    for (settings, text, tokens, finish) in [
        ("rollout.stop=</answer>", "It is 5</answer>.", 3, "stop"),
        ("rollout.stop=[words,is]", "It is 5", 1, "stop"),
        ("rollout.stop=<|cough|>", "It is 5</answer>.", 4, "stop"),
        // The prompt has it too, and is not searched.
        ("rollout.stop=Why", "It is 5</answer>. More words", 7, "stop"),
        ("rollout.stop=</answer> rollout.max_tokens=3", "It is 5</answer>.", 3, "stop"),
        ("rollout.stop=</answer> rollout.max_tokens=2", "It is 5</ans", 2, "length"),
    ] {
        let words =
            Vec::from_iter(["generate", "model=m", "threads=1"].into_iter().chain(settings.split(' ')));
        let line = scratch.pipe(&words, r#"{"prompt": "Why?"}"#).ok().lines().remove(0);
        assert_eq!(line["text"], text, "{settings}");
        assert_eq!(line["ids"].as_array().unwrap().len(), tokens, "{settings}");
        assert_eq!(line["finish"], finish, "{settings}");
    }
}

#[test]
fn training_evaluation_and_every_turn_of_an_episode_stop_there() {
    let scratch = with_parrot();
    let roles =
        "workflow.roles=[{name: a, prompt: '{{ question }}'}, {name: b, prompt: 'Again: {{ question }}'}]";
    for (run, words) in [("single", &[][..]), ("chain", &[roles])] {
        let settings = "model=m data.chat=true data.test=test.jsonl steps=1 rollout.stop=</answer>";
        scratch.try_train_with(run, settings, words).ok();
        let lines: Vec<Value> = ["rollouts", "evaluations"]
            .iter()
            .flat_map(|log| scratch.lines(&format!("{run}/{log}.jsonl")))
            .collect();
        assert_eq!(lines.len(), 12 * (1 + words.len()) + 4);
        assert!(
            lines.iter().all(|line| line["text"] == "It is 5</answer>." && line["finish"] == "stop"),
            "{lines:?}"
        );
    }
}

/// The same draws, cut where the text first has the string, and learnt from with the sampler's own numbers.
#[test]
fn stopping_only_shortens_what_would_have_been_sampled() {
    let scratch = workspace(3, 1);
    let whole = scratch.train("whole", "steps=1 rollout.max_tokens=30");
    let cut = scratch.train("cut", r#"steps=1 rollout.max_tokens=30 rollout.stop=["1","W"]"#);
    let ids = |line: &Value| line["completion_ids"].as_array().unwrap().clone();
    let mut shortened = 0;
    for (whole, cut) in whole.rollouts.iter().zip(&cut.rollouts) {
        assert!(ids(whole).starts_with(&ids(cut)));
        let first = |line: &Value| line["text"].as_str().unwrap().find(['1', 'W']);
        assert_eq!(first(cut), first(whole));
        shortened += usize::from(ids(cut).len() < ids(whole).len());
    }
    assert!(shortened > 0);
    assert_eq!(cut.metric("logprob_gap"), [0.0]);
}
