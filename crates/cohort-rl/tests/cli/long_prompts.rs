//! A long prompt that a group shares.

use serde_json::{Value, json};

use crate::runs::workspace;

#[test]
fn a_micro_batch_has_room_for_the_whole_group_and_the_gradient_is_the_same() {
    let scratch = workspace(0, 0);
    scratch.write("train.jsonl", json!({"question": "0123456789".repeat(150)}).to_string());
    let settings = "precision=f32 steps=1 rollout.group_size=8 rollout.max_tokens=16";
    scratch.try_train("run", settings).exits(0, &["where rows share a long prompt"]);
    let plan: Value = serde_json::from_slice(&scratch.read("run/plan.json")).unwrap();
    let [usual, stretched] =
        ["micro_batch_tokens", "stretched_tokens"].map(|name| plan[name].as_u64().unwrap());
    assert_eq!(stretched, usual + 7 * 16);

    // A run that was planned without a stretch keeps its plan.
    scratch.copy_folder(&scratch.path("run"), "unstretched");
    let state = "unstretched/checkpoints/step-1/state.json";
    let old = String::from_utf8(scratch.read(state)).unwrap().replace("stretched_tokens", "unknown");
    let mut manifest: Value =
        serde_json::from_slice(&scratch.read("run/checkpoints/step-1/manifest.json")).unwrap();
    manifest["files"]["state.json"] = crc32fast::hash(old.as_bytes()).into();
    scratch.write(state, old);
    scratch.write("unstretched/checkpoints/step-1/manifest.json", manifest.to_string());
    assert!(!scratch.resume("unstretched", "steps=2").ok().stderr.contains("where rows share"));
    scratch.resume("run", "steps=2").exits(0, &["where rows share"]);
    let [whole, row_by_row] = ["run", "unstretched"].map(|run| scratch.finished(run).metric("grad_norm")[1]);
    assert!(whole > 0.0 && (whole / row_by_row - 1.0).abs() < 1e-4, "{whole} {row_by_row}");
}
