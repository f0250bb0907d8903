//! Learning from a teacher's log-probabilities.

use std::fs;

use serde_json::Value;

use crate::runs::{numbers, workspace};
use crate::supervised::comparable;
use crate::support::{Scratch, model};

fn distilling(teacher: &str) -> String {
    format!("algorithm=distill reward=null rollout.group_size=1 teacher={teacher}")
}

impl Scratch {
    /// A copy of a tiny model in `folder`, with `from` replaced by `to` in one of its files.
    fn edited_model(&self, folder: &str, file: &str, from: &str, to: &str) {
        for entry in fs::read_dir(model("qwen3")).unwrap().map(Result::unwrap) {
            self.write(&format!("{folder}/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
        let file = format!("{folder}/{file}");
        self.write(&file, String::from_utf8(self.read(&file)).unwrap().replace(from, to));
    }
}

#[test]
fn a_student_comes_closer_to_a_teacher_of_another_family_without_a_reward() {
    let scratch = workspace(32, 32);
    let settings = format!(
        "{} rollout.prompts=32 steps=12 optimizer.lr=3e-3 data.test=test.jsonl",
        distilling(&model("llama"))
    );
    let output =
        scratch.try_train("run", &settings).exits(0, &["teacher: ", "for the teacher", "KL to the teacher"]);
    assert!(!output.stderr.contains("signal") && !output.stderr.contains("unscored"), "{}", output.stderr);
    let run = scratch.finished("run");
    let [before, after] = numbers(&run.evaluations, "eval_teacher_kl")[..] else {
        panic!("{:?}", run.evaluations)
    };
    assert!(0.0 < after && after < 0.8 * before, "{before} {after}");
    assert_eq!(scratch.run(&["eval", "run", "--json"]).ok().lines()[0]["teacher_kl"], after);
    scratch.run(&["eval", "run", "teacher=null"]).refused(&["settings are missing: add reward"]);
}

#[test]
fn a_model_has_nothing_to_learn_from_itself_and_rewards_are_only_logged() {
    let run = workspace(6, 0).train("run", &format!("algorithm=distill teacher={}", model("qwen2")));
    assert_eq!((run.metric("teacher_kl"), run.metric("grad_norm")), (vec![0.0; 2], vec![0.0; 2]));
    assert!(run.metric("reward")[0] > 0.0);
}

#[test]
fn it_resumes_to_the_byte_with_the_same_teacher_only() {
    let scratch = workspace(7, 0);
    let settings =
        format!("teacher={} algorithm.teacher_coef=0.5 steps=3 save.every=1 sync.offset=1", model("qwen3"));
    let whole = scratch.train("run", &settings);
    let resumed = scratch.resumed_after("run", 2);
    assert!(resumed.weights == whole.weights && comparable(&resumed) == comparable(&whole));
    let other = format!("teacher={}", model("olmo2"));
    scratch
        .run(&["train", "--resume", "run", "steps=4", &other])
        .refused(&["the teacher's weights have changed"]);
}

#[test]
fn the_teacher_counts_in_the_memory_plan() {
    let scratch = workspace(3, 0);
    scratch.train("alone", "memory=0.3GB");
    let settings = format!("{} memory=0.3GB", distilling(&model("qwen3")));
    scratch.try_train("run", &settings).refused(&["the teacher takes", "a smaller teacher"]);
}

#[test]
fn a_teacher_that_cannot_read_the_student_is_refused() {
    let scratch = workspace(3, 0);
    scratch.edited_model("other", "tokenizer.json", "<|turn|>", "<|role|>");
    scratch.try_train("run", &distilling("other")).refused(&[
        "teacher=other",
        "another tokenizer",
        "`<|role|>`",
    ]);
    scratch.edited_model(
        "short",
        "config.json",
        "\"max_position_embeddings\": 2048",
        "\"max_position_embeddings\": 8",
    );
    scratch.try_train("run", &distilling("short")).refused(&["teacher=short", "context of 8"]);
    scratch.edited_model("terse", "chat_template.jinja", "Be brief.", "Be terse.");
    scratch
        .try_train("run", &format!("{} data.chat=true", distilling("terse")))
        .exits(0, &["chat template differs"]);
}

#[test]
fn a_teacher_and_its_coefficient_need_each_other() {
    let scratch = workspace(3, 0);
    scratch.try_train("run", "algorithm=distill").refused(&["teacher=HUB_ID_OR_FOLDER"]);
    scratch.try_train("run", &format!("teacher={}", model("qwen3"))).refused(&["algorithm=distill"]);
    let batch = r#"{"settings": {"preset": "distill"}, "rows": [{"prompt": 0, "logp": [-1, -2], "teacher_logp": [-3, -1]}]}"#;
    let grad: Value = serde_json::json!([[1.0, -0.5]]);
    assert_eq!(scratch.pipe(&["loss"], batch).ok().lines()[0]["grad"], grad);
}
