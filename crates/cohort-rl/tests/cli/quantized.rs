//! Frozen weights in 4 bits. `checks/test_quantized.py` compares them with bitsandbytes.

use serde_json::{Value, json};

use crate::runs::{column, numbers, workspace};
use crate::support::{Scratch, model};

/// Its folder `base/model` has a random model of that family, whose rows are whole blocks of NF4.
pub fn with_wide_model(family: &str) -> Scratch {
    let scratch = workspace(12, 20);
    scratch.copy_folder(model(family).as_ref(), "shape");
    let mut config: Value = serde_json::from_slice(&scratch.read("shape/config.json")).unwrap();
    let sizes = json!({"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 16,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2});
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    scratch.write("shape/config.json", config.to_string());
    scratch.train("base", "model=shape init=random optimizer.lr=0 steps=1");
    scratch
}

fn largest_gap(a: Vec<Value>, b: Vec<Value>) -> f64 {
    let [a, b] = [a, b].map(|rows| serde_json::from_value::<Vec<Vec<f64>>>(rows.into()).unwrap().concat());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

#[test]
fn an_adapter_learns_on_the_weights_that_were_sampled_and_they_take_less_memory() {
    for (family, targets) in [("qwen2", "null"), ("qwen3_moe", "v_proj,o_proj,up_proj,down_proj,experts")] {
        let scratch = with_wide_model(family);
        let settings = format!(
            "model=base/model lora.rank=4 lora.targets={targets} optimizer.lr=1e-2 rollout.group_size=8"
        );
        let run = scratch.train(
            "run",
            &format!("{settings} quantize=nf4 steps=16 data.test=test.jsonl eval.temperature=1"),
        );
        let rewards = numbers(&run.evaluations, "eval_reward");
        assert!(rewards[1] > rewards[0] + 0.2, "{family}: {rewards:?}");
        // Scoring has many rows where the sampler had few, and so expands the weights in another way.
        let rows = run.rollouts_of(1);
        let sampled = column(rows.iter().copied(), "logprobs");
        assert_eq!(scratch.logprobs("base/model", "quantize=nf4", &rows), sampled);
        assert!(largest_gap(scratch.logprobs("base/model", "", &rows), sampled) > 0.05);
        assert_eq!(scratch.run(&["eval", "run", "--json"]).ok().lines()[0]["reward"], rewards[1]);

        scratch.train("plain", &format!("{settings} steps=1"));
        let [small, large] = ["run", "plain"]
            .map(|run| numbers(&scratch.lines(&format!("{run}/plan.json")), "weight_bytes")[0]);
        assert!(small < 0.6 * large, "{family}: {small} {large}");
    }
}

#[test]
fn the_merged_model_and_a_checkpoint_are_what_was_trained() {
    let scratch = with_wide_model("qwen2");
    let settings = "model=base/model lora.rank=4 optimizer.lr=1e-2 quantize=nf4 precision=f32";
    let run = scratch.train("run", &format!("{settings} steps=3"));
    scratch.train("short", settings);
    let rows = run.rollouts_of(3);
    let gap = |model, settings| {
        largest_gap(scratch.logprobs(model, settings, &rows), column(rows.iter().copied(), "logprobs"))
    };
    assert_eq!(gap("short", "precision=f32 quantize=nf4"), 0.0);
    for merged in ["short/model", "short/checkpoints/step-2"] {
        assert!(gap(merged, "precision=f32") < 1e-4, "{merged}");
    }
    let score = |model: &str, quantize: &str| scratch.pipe(&["score", model, quantize], rows[0].to_string());
    scratch.run(&["export", "short/checkpoints/step-2", "exported"]).ok();
    for merged in ["model=short/model", "model=exported"] {
        score(merged, "quantize=nf4").exits(0, &["rounds most of that away"]);
    }
    score("model=exported/adapter", "quantize=null").exits(0, &["trained on a base in NF4"]);
    assert!(!score("model=short/adapter", "quantize=nf4").ok().stderr.contains("warning"));

    scratch.resume("short", "steps=3 quantize=null").refused(&["quantize"]);
    scratch.resume("short", "steps=3").ok();
    assert_eq!(scratch.finished("short").weights, run.weights);
}

#[test]
fn only_frozen_weights_are_quantised() {
    let scratch = workspace(6, 0);
    scratch.try_train("a", "quantize=nf4").refused(&["4 bits", "lora.rank=16"]);
    let distilling = format!("teacher={} algorithm.teacher_coef=1 steps=1", model("qwen2"));
    let output = scratch.try_train("b", &format!("{distilling} quantize=nf4")).ok();
    let quantized = Vec::from_iter(output.stderr.lines().filter(|line| line.contains("in NF4")));
    assert!(quantized.len() == 1 && quantized[0].starts_with("teacher:"), "{quantized:?}");
    assert!(scratch.finished("b").metric("teacher_kl")[0].abs() > 1e-4);
    assert_eq!(scratch.train("c", &distilling).metric("teacher_kl"), [0.0]);
}

#[test]
fn trls_options_mean_it() {
    let scratch = workspace(6, 0);
    let dry_run =
        |options: &str| scratch.try_train("a", &format!("--dry-run --use_peft true {options}")).ok();
    let fp4 = dry_run("--load_in_4bit true --bnb_4bit_quant_type fp4");
    assert!(fp4.stdout.contains("quantize: nf4") && fp4.stderr.contains("held in NF4"), "{}", fp4.stderr);
    assert!(dry_run("--load_in_4bit false --bnb_4bit_quant_type fp4").stdout.contains("quantize: null"));
}
