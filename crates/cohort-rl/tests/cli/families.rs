//! Recurrent layers, experts, windows and vision towers, in whole runs.

use serde_json::{Value, json};

use crate::runs::{column, workspace};
use crate::support::{Scratch, model};
use crate::workflows::DOORS;

const FAMILIES: [&str; 7] =
    ["qwen3_5", "qwen3_5_moe_text", "qwen3_moe", "granitemoe", "gemma3", "phi3", "mistral_window"];

#[test]
fn each_family_resumes_and_exports_as_if_it_had_never_stopped() {
    for (family, lora) in
        FAMILIES.into_iter().flat_map(|family| ["", "lora.rank=2"].map(|lora| (family, lora)))
    {
        let scratch = workspace(9, 0);
        let settings = format!("model={} warm_start.steps=1 algorithm.kl_coef=0.1 {lora}", model(family));
        let whole = scratch.train("whole", &settings);
        scratch.train("parts", &format!("{settings} steps=1"));
        scratch.resume("parts", "steps=2").ok();
        assert!(scratch.finished("parts").weights == whole.weights, "{family} {lora}");

        scratch.run(&["export", "whole", "exported"]).ok();
        assert!(scratch.read("exported/model.safetensors") == whole.weights, "{family} {lora}");
    }
}

/// Several turns have no stash, so the trainer computes all that the sampler did again.
#[test]
fn sampler_and_trainer_agree_to_the_bit_over_several_turns() {
    for family in FAMILIES {
        let scratch = workspace(0, 0);
        let run =
            scratch.train("run", &format!("{DOORS} model={} algorithm.entropy_coef=0.01", model(family)));
        let plan: Value = serde_json::from_slice(&scratch.read("run/plan.json")).unwrap();
        assert_eq!(plan["stash_tokens"], 0);
        assert_eq!(
            [run.metric("trained_share"), run.metric("logprob_gap")],
            [[1.0; 2], [0.0; 2]],
            "{family}"
        );
        assert!(run.metric("turns")[0] > 1.0);
    }
}

#[test]
fn a_run_that_starts_from_a_checkpoint_still_saves_the_vision_tower() {
    let scratch = workspace(9, 0);
    let first = scratch.train("first", &format!("model={}", model("qwen3_5")));
    let second = scratch.train("second", "model=first/checkpoints/step-2 optimizer.lr=0");
    assert!(second.weights == first.weights);
    assert!(String::from_utf8_lossy(&second.weights).contains("model.visual.pos_embed.weight"));
}

#[test]
fn an_export_refuses_to_copy_from_weights_that_have_changed() {
    let scratch = workspace(9, 0);
    scratch.train("base", &format!("model={}", model("qwen3_5")));
    let run = scratch.train("run", "model=base/model");
    scratch.write("base/model/model.safetensors", run.weights);
    scratch.run(&["export", "run", "exported"]).refused(&["not those that the run started from"]);
}

#[test]
fn only_a_model_with_experts_logs_their_load() {
    let scratch = workspace(9, 0);
    let run = scratch.train("experts", &format!("model={} warm_start.steps=1", model("granitemoe")));
    // Each token goes to two of its four experts.
    assert!(run.metric("expert_imbalance").iter().all(|imbalance| 1.0 < *imbalance && *imbalance <= 2.0));
    assert!(run.metric("idle_expert_share").iter().all(|share| *share <= 0.5));
    assert_eq!(column(&scratch.train("dense", "").steps, "expert_imbalance"), [Value::Null, Value::Null]);
}

fn adapter_config(scratch: &Scratch, run: &str) -> Value {
    serde_json::from_slice(&scratch.read(&format!("{run}/adapter/adapter_config.json"))).unwrap()
}

#[test]
fn an_adapter_leaves_the_experts_alone_unless_asked_and_names_a_target_that_is_lacking() {
    let scratch = workspace(9, 0);
    let lora = format!("model={} lora.rank=2", model("granitemoe"));
    scratch.train("usual", &lora);
    assert_eq!(
        adapter_config(&scratch, "usual")["target_modules"],
        json!(["q_proj", "k_proj", "v_proj", "o_proj"])
    );
    assert_eq!(adapter_config(&scratch, "usual")["target_parameters"], Value::Null);

    let asked = scratch.train("asked", &format!("{lora} precision=f32 lora.targets=experts steps=3"));
    scratch.train("short", &format!("{lora} precision=f32 lora.targets=experts"));
    let rows = asked.rollouts_of(3);
    assert_eq!(scratch.logprobs("short/adapter", "precision=f32", &rows), column(rows.clone(), "logprobs"));

    scratch
        .try_train("a", &format!("{lora} lora.targets=q_proj,up_proj"))
        .refused(&["up_proj", "o_proj, experts"]);
    scratch
        .try_train("a", &format!("model={} lora.adapter=usual", model("phi3")))
        .refused(&["q_proj", "qkv_proj"]);
}

#[test]
fn long_rope_is_a_choice_for_the_whole_run() {
    let scratch = workspace(9, 0);
    let phi = format!("model={}", model("phi3"));
    let [short, long] = ["false", "true"].map(|long| scratch.train(long, &format!("{phi} long_rope={long}")));
    assert_ne!(short.rollouts[0]["logprobs"], long.rollouts[0]["logprobs"]);
    let rows = long.rollouts_of(1);
    let as_trained = scratch.logprobs("true/model", "long_rope=true", &rows);
    for saved in ["true", "true/model", "true/checkpoints/step-2"] {
        assert_eq!(scratch.logprobs(saved, "", &rows), as_trained, "{saved}");
    }
    scratch.resume("true", "steps=3 long_rope=false").refused(&["long_rope"]);
    scratch.try_train("a", &format!("{phi} rollout.max_tokens=1500")).refused(&["1280", "long_rope=true"]);
    scratch.try_train("a", "long_rope=true").refused(&["LongRoPE"]);
}
