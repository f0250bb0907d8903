//! LoRA. `checks/test_adapters.py` compares it with PEFT.

use serde_json::Value;

use crate::runs::{column, numbers, workspace};
use crate::support::model;

#[test]
fn an_adapter_learns_and_is_the_model_that_the_run_sampled() {
    let scratch = workspace(12, 20);
    let settings = "lora.rank=4 optimizer.lr=3e-2 rollout.group_size=8 algorithm.kl_coef=0.01";
    let run = scratch.train("run", &format!("{settings} steps=16 data.test=test.jsonl eval.temperature=1"));
    let rewards = numbers(&run.evaluations, "eval_reward");
    assert!(rewards[1] > rewards[0] + 0.2, "{rewards:?}");
    assert_eq!((run.metric("logprob_gap"), run.metric("kl")[0]), (vec![0.0; 16], 0.0));

    // The last step was sampled by the adapter of a run that is one step shorter.
    scratch.train("short", &format!("{settings} steps=15"));
    let rows = run.rollouts_of(16);
    let base = model("qwen2");
    let sampled = column(rows.iter().copied(), "logprobs");
    assert_eq!(scratch.logprobs("short/adapter", "", &rows), sampled);
    assert_eq!(scratch.logprobs(&base, "lora.adapter=short/adapter", &rows), sampled);
    assert_ne!(scratch.logprobs(&base, "", &rows), sampled);
    assert_eq!(scratch.run(&["eval", "run", "--json"]).ok().lines()[0]["reward"], rewards[1]);

    let further =
        scratch.train("further", "model=run/adapter algorithm.kl_coef=0.1 algorithm.entropy_coef=0.1");
    assert!(further.metric("kl")[0] == 0.0 && further.metric("kl")[1] > 0.0, "the reference has the adapter");
    scratch.run(&["eval", "further", "data.test=test.jsonl"]).ok();
    let instead = scratch.pipe(&["score", "run", &format!("model={base}")], rows[0].to_string()).ok().lines();
    assert_eq!(
        column(&instead, "logprobs"),
        scratch.logprobs(&base, "", &rows[..1]),
        "another model has no adapter"
    );
}

#[test]
fn weight_decay_spares_the_frozen_weights_and_the_merged_model_has_the_adapter() {
    let scratch = workspace(6, 0);
    let settings = "lora.rank=4 precision=f32 optimizer.lr=3e-2 optimizer.weight_decay=0.5";
    let run = scratch.train("run", &format!("{settings} steps=3"));
    scratch.train("short", settings);
    let rows = run.rollouts_of(3);
    let flat = |rows: Vec<Value>| serde_json::from_value::<Vec<Vec<f64>>>(rows.into()).unwrap().concat();
    let sampled = flat(column(rows.iter().copied(), "logprobs"));
    let gap = |folder: &str| {
        let scored = flat(scratch.logprobs(folder, "precision=f32", &rows));
        scored.iter().zip(&sampled).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
    };
    let [adapted, merged, base] = ["short/adapter", "short/model", &model("qwen2")].map(gap);
    assert!(adapted == 0.0 && merged < 1e-4 && base > 0.1, "{adapted} {merged} {base}");
}

#[test]
fn an_adapter_that_would_be_run_wrongly_is_refused() {
    let scratch = workspace(6, 0);
    scratch.train("run", "lora.rank=2 lora.targets=k_proj,up_proj");
    scratch.try_train("a", "lora.adapter=run/adapter lora.rank=4").refused(&["rank 2", "k_proj, up_proj"]);
    scratch
        .try_train_with("a", "lora.adapter=run/adapter", &[&format!("model={}", model("llama"))])
        .refused(&["shape"]);
    let config = String::from_utf8(scratch.read("run/adapter/adapter_config.json")).unwrap();
    scratch
        .write("run/adapter/adapter_config.json", config.replace("\"bias\"", "\"use_dora\": true, \"bias\""));
    scratch.try_train("a", "lora.adapter=run/adapter").refused(&["use_dora"]);
}

#[test]
fn an_adapter_over_changed_weights_brings_a_warning() {
    let scratch = workspace(6, 2);
    scratch.train("base", "");
    let other = scratch.train("other", "seed=1");
    scratch.train("run", "model=base/model lora.rank=2 data.test=test.jsonl save.every=0");
    assert!(!scratch.run(&["eval", "run"]).ok().stderr.contains("other weight files"));

    scratch.write("base/model/model.safetensors", other.weights);
    scratch
        .run(&["eval", "run"])
        .exits(0, &["warning: the adapter was trained on other weight files", "base/model"]);
}
