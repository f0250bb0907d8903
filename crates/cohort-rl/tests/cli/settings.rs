//! Layers, values and their errors.

use serde_json::json;

use crate::dry_run::{DryRun, dry_run, refused};
use crate::support::{Scratch, cohort, model};

#[test]
fn later_layers_win_and_each_value_says_where_it_came_from() {
    let scratch = Scratch::new();
    scratch.write("mine.yaml", "extends: quickstart\nseed: 1\nrollout: {prompts: 2, top_k: 5}\nthreads: 1");
    scratch.write("a.yaml", "seed: 2\nrollout.prompts: 3\nthreads: 2\nsteps: 5");
    scratch.write("b.yaml", "seed: 3\nthreads: 3");
    let run = scratch
        .dry_run("seed=4 --config a.yaml mine.yaml --config=b.yaml seed=5")
        .has("seed=5 threads=3 rollout.prompts=3 rollout.top_k=5 rollout.max_tokens=16 rollout.top_p=1");
    let origins = ["seed", "threads", "prompts", "top_k", "max_tokens", "top_p"].map(|key| run.origin(key));
    assert_eq!(origins, ["command line", "b.yaml", "a.yaml", "mine.yaml", "recipe quickstart", "default"]);
    assert_eq!(run.stderr, "");
    assert!(!scratch.path("runs").exists());
}

#[test]
fn the_spellings_of_an_assignment_agree() {
    let expected =
        dry_run("quickstart rollout.top_k=3 algorithm.reward_bias=-1 algorithm.kl_ratio=true").stdout;
    for line in [
        "--rollout.top_k=3 --algorithm.reward_bias=-1 --algorithm.kl_ratio=True quickstart",
        "--rollout.top-k 3 quickstart --algorithm.kl_ratio --algorithm.reward_bias -1",
        r#"quickstart --algorithm.kl_ratio rollout.top_k=3.0 algorithm={"reward_bias":-1}"#,
    ] {
        assert_eq!(dry_run(line).stdout, expected, "{line}");
    }
}

#[test]
fn text_is_taken_as_typed_and_printed_inert() {
    for text in
        ["007", "1.10", "True", "no", "a: b # c", "[x", "{{ q }}", "\"hi\"", "x=y", "", "a\n\u{1b}[2J\u{9b}"]
    {
        let run = DryRun::of(cohort(&["train", "quickstart", "--system_prompt", text, "--dry-run"]));
        assert_eq!(run.get("system_prompt"), text);
        assert!(!run.stdout.contains(['\u{1b}', '\u{9b}']));
    }
    let error = cohort(&["train", "quickstart", "seed=\u{1b}[2J"]).refused(&["seed"]);
    assert!(!error.stderr.contains('\u{1b}'));
}

#[test]
fn null_unsets_a_setting_or_a_section() {
    dry_run("quickstart system_prompt=null rollout=null steps=null")
        .has("system_prompt=null rollout.max_tokens=256 steps=null epochs=1");
    dry_run("quickstart algorithm=raft_pp algorithm.ratio_cap=null").has("algorithm.ratio_cap=null");
    dry_run("quickstart eval.metric=null epochs=null").has("eval.metric=null steps=3 epochs=null");
}

#[test]
fn values_take_the_forms_that_people_write() {
    dry_run("quickstart steps=1e3 optimizer.lr=2e-6 memory=1.5gb precision=F32 data.chat=False")
        .has("steps=1000 optimizer.lr=0.000002 memory=1500MB precision=f32 data.chat=false");
    let run =
        dry_run("quickstart chat_template_kwargs.enable_thinking=False chat_template_kwargs.x=2 memory=4GiB");
    assert_eq!(
        run.has("memory=4GiB").get("chat_template_kwargs"),
        &json!({"enable_thinking": false, "x": 2})
    );
}

#[test]
fn a_preset_resets_earlier_layers_but_not_the_tasks_own_terms() {
    let scratch = Scratch::new();
    scratch.write(
        "a.yaml",
        "algorithm: {preset: gspo, clip_low: 0.1, kl_coef: 0.04, entropy_coef: 0.01, reward_scale: 3, kl: k2}",
    );
    scratch.dry_run("quickstart --config a.yaml algorithm.clip_high=0.3 algorithm=dapo").has(
        "algorithm.preset=dapo algorithm.clip_high=0.3 algorithm.select=mixed_groups algorithm.clip_low=0.2
         algorithm.ratio_level=token algorithm.kl=k3
         algorithm.kl_coef=0.04 algorithm.entropy_coef=0.01 algorithm.reward_scale=3",
    );
}

#[test]
fn printed_settings_read_back_and_take_another_preset() {
    let scratch = Scratch::new();
    let first = scratch.dry_run("amc12 algorithm=reinforce_rej epochs=2 memory=3GB save.best=true");
    scratch.write("again.yaml", &first.stdout);
    let again = scratch.dry_run("again.yaml");
    assert_eq!((&again.settings, again.stderr.as_str()), (&first.settings, ""));
    for preset in ["marti", "grpo"] {
        let fresh = dry_run(&format!("amc12 algorithm={preset}"));
        assert_eq!(
            scratch.dry_run(&format!("again.yaml algorithm={preset}")).get("algorithm"),
            fresh.get("algorithm")
        );
    }
}

#[test]
fn alternatives_replace_each_other() {
    dry_run("quickstart epochs=2").has("steps=null epochs=2");
    dry_run("quickstart epochs=2 steps=3").has("steps=3 epochs=null");
    dry_run("amc12 data.test=t.jsonl").has("data.test=t.jsonl data.holdout=null");
    dry_run("gsm8k data.holdout=0.2").has("data.test=null data.holdout=0.2");
    dry_run("amc12 save.best=true data.test=null").has("data.holdout=null save.best=false");
    refused("quickstart data.test=null save.best=true", &["save.best=true (command line)", "data.test=null"]);
}

#[test]
fn local_training_data_leaves_a_recipes_hub_test_set_out() {
    let scratch = Scratch::new();
    scratch.write("sums/train.jsonl", "");
    scratch.write("sums/test.jsonl", "");
    scratch
        .dry_run("mc-grpo-gsm8k-qwen3-1.7b data.train=sums/train.jsonl")
        .has("data.test=null save.best=false")
        .says(&["openai/gsm8k", "data.holdout"]);
    scratch.dry_run("gsm8k data.train=sums").has("data.test=sums");
    scratch.dry_run("gsm8k data.train=sums data.test=a/b").has("data.test=a/b");
    scratch.dry_run("math data.train=a/b").has("data.test=HuggingFaceH4/MATH-500");
}

#[test]
fn the_metric_and_the_weights_follow_the_rewards() {
    dry_run("gsm8k reward=[boxed,math]").has("eval.metric=math");
    dry_run("gsm8k reward=mine.py:f").has("eval.metric=number");
    dry_run("gsm8k reward=math eval.metric=exact").has("eval.metric=exact");
    dry_run("model=m data.train=d reward=mine.py:f").has("eval.metric=null");
    let scratch = Scratch::new();
    scratch.write("two.yaml", "extends: gsm8k\nreward: [number, boxed]\nalgorithm.reward_weights: [1, 0.2]");
    scratch.dry_run("two.yaml reward=math").has("algorithm.reward_weights=null").says(&["reward_weights"]);
    scratch.try_dry_run("two.yaml algorithm.reward_weights=[1]").refused(&["(command line)", "(two.yaml)"]);
}

#[test]
fn the_output_defaults_to_a_fresh_folder() {
    let scratch = Scratch::new();
    scratch.write("runs/quickstart-1/config.yaml", "");
    scratch.dry_run("quickstart").has("output=runs/quickstart-2");
}

#[test]
fn paths_in_a_file_are_looked_for_beside_it_first() {
    let scratch = Scratch::new();
    scratch.write("task/base.yaml", "model: org/name\ndata: {train: a.csv, test: b.csv}\nreward: r.py:f");
    scratch.write("task/main.yaml", "extends: base.yaml\noutput: out");
    for name in ["task/a.csv", "a.csv", "b.csv", "task/r.py"] {
        scratch.write(name, "");
    }
    let run = scratch
        .dry_run("task/main.yaml")
        .has("model=org/name data.train=task/a.csv data.test=b.csv output=out");
    assert_eq!(run.get("reward"), &json!(["task/r.py:f"]));
}

#[test]
fn a_runs_config_repeats_it_from_another_folder() {
    let first = Scratch::new();
    let elsewhere = Scratch::new();
    first.write("rows.jsonl", "{\"prompt\": \"1 + 1\"}\n{\"prompt\": \"2 + 3\"}\n");
    let model = format!("model={}", model("qwen2"));
    let sizes = ["rollout.prompts=2", "rollout.max_tokens=40", "steps=2", "optimizer.lr=1e-3", "output=one"];
    let task = ["train", &model, "data.train=rows.jsonl", "reward={use: regex, pattern: '^[a-m]'}"];
    first.run(&[&task[..], &sizes].concat()).ok();
    elsewhere.run(&["train", first.path("one/config.yaml").to_str().unwrap(), "output=two"]).ok();
    assert_eq!(first.lines("one/rollouts.jsonl"), elsewhere.lines("two/rollouts.jsonl"));
    assert!(first.read("one/model/model.safetensors") == elsewhere.read("two/model/model.safetensors"));
}

#[test]
fn a_misspelt_name_gets_the_nearest() {
    for (typed, meant) in [
        ("rollout.groupsize=2", "rollout.group_size"),
        ("lr=1", "optimizer.lr or warm_start.lr"),
        ("optimiser.warmup=1", "optimizer.warmup"),
        ("algorithm.clip_hihg=1", "algorithm.clip_high"),
        ("algoritm=dapo", "algorithm"),
        ("algorithm=mc-grpo", "mc_grpo"),
        ("--num_generation 2", "num_generations"),
        ("--dryrun", "--dry-run"),
    ] {
        refused(&format!("quickstart {typed}"), &[&format!("did you mean {meant}?"), "command line"]);
    }
    refused("quickstart algorithm.beta=0.1", &["did you mean beta?"]);
    refused("quickstrat", &["did you mean quickstart?"]);
    refused("quickstart reward=numbr", &["number"]);
}

#[test]
fn a_bad_value_is_refused_with_what_would_do() {
    for (typed, words) in [
        ("rollout.group_size=0", "from 1"),
        ("rollout.prompts=2.5", "whole number"),
        ("rollout.top_p=1.5", "up to 1"),
        ("optimizer.lr=nan", "a number"),
        ("optimizer.warmup=2.5", "fraction"),
        ("seed=-1", "from 0"),
        ("steps=", "whole number"),
        ("data.shuffle=maybe", "true or false"),
        ("data.holdout=1", "below 1"),
        ("memory=4", "4GB"),
        ("device=tpu", "auto, cpu, cuda"),
        ("algorithm.scale=std", "group_std"),
        ("algorithm.prune_rate=1", "below 1"),
        ("rollout=3", "group_size"),
        ("lora.alpha=8", "lora.rank"),
        ("lora.targets=[lm_head]", "q_proj"),
        ("workflow=double", "single"),
        ("save.keep=0", "from 1"),
    ] {
        refused(&format!("quickstart {typed}"), &[typed.split('=').next().unwrap(), "command line", words]);
    }
    refused("", &["model=", "data.train=", "reward="]);
    refused("quickstart --output_dir", &["output_dir", "needs text"]);
    refused("quickstart gsm8k", &["quickstart", "gsm8k", "--config"]);
}

#[test]
fn an_impossible_combination_names_both_settings_and_their_origins() {
    let scratch = Scratch::new();
    scratch.write("a.yaml", "algorithm.unit: episode");
    scratch
        .try_dry_run("mc-grpo-gsm8k-qwen3-1.7b --config a.yaml")
        .refused(&["algorithm.select=drop_pivot (preset mc_grpo)", "algorithm.unit=episode (a.yaml)"]);
}

#[test]
fn traps_and_idle_settings_are_warned_of() {
    dry_run("quickstart algorithm=mc_grpo rollout.group_size=3").says(&["warning", "odd group size"]);
    dry_run("quickstart algorithm.prune_rate=0.5").says(&["prune_rate=0.5 has no effect"]);
    dry_run("quickstart rollout.temperature=0").says(&["nothing to compare"]);
}

#[test]
fn a_file_reads_the_same_as_windows_saves_it() {
    let scratch = Scratch::new();
    let text = "extends: quickstart\nsystem_prompt: |\n  one\n  two\nrollout:\n  prompts: 3\n";
    scratch.write("a.yaml", text);
    let clean = scratch.dry_run("a.yaml").has("rollout.prompts=3");
    scratch.write("a.yaml", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(scratch.dry_run("a.yaml").stdout, clean.stdout);
}

#[test]
fn a_broken_file_is_named_with_the_cause() {
    let scratch = Scratch::new();
    let large = "#".repeat(2 << 20);
    let deep = format!("a: {}", "[".repeat(10_000));
    for (content, cause) in [
        (&b"seed: 1\nseed: 2\n"[..], "line 2"),
        (b"seed: 1\nrollout: [\n", "line"),
        (b"rollout.prompts: 1\nrollout: {prompts: 2}", "also says rollout.prompts=1"),
        (b"chat_template_kwargs: {a: 1, a: 2}", "duplicate"),
        (b"system_prompt: !important Be brief", "single quotes"),
        (b"system_prompt: \"Use \\sqrt\"", "single quotes"),
        (b"seed: 1\n---\nseed: 2\n", "document"),
        (b"seed=1\n", "key: value"),
        (b"system_prompt: caf\xe9", "UTF-8"),
        (b"system_prompt: 1.10", "quotes"),
        (b"extends: bad.yaml", "circle"),
        (large.as_bytes(), "1 MB"),
        (deep.as_bytes(), "cannot read"),
    ] {
        scratch.write("bad.yaml", content);
        scratch.try_dry_run("quickstart --config bad.yaml").refused(&["bad.yaml", cause]);
    }
    scratch.try_dry_run("gone.yaml").refused(&["cannot read gone.yaml"]);
}

fn with_line(line: &str) -> DryRun {
    let scratch = Scratch::new();
    scratch.write("base.yaml", "extends: quickstart\nsteps: 5\nrollout.prompts: 2");
    scratch.write("a.yaml", format!("extends: base.yaml\n{line}\n"));
    scratch.dry_run("a.yaml")
}

#[test]
fn text_that_yaml_garbles_is_warned_of() {
    for (line, warning) in [
        (r#"system_prompt: "Put it in \boxed{}""#, r"line 2: between double quotes, the \b of \boxed"),
        (r#"system_prompt: "Say\n\frac{1}{2}""#, r"\frac"),
        (r#"system_prompt: "2 \times 3""#, r"\times"),
        (r#"reward: {use: regex, pattern: "\bdone"}"#, r"\bdone"),
        ("system_prompt: Put the answer after #### please", "system_prompt ends before `#### please`"),
        ("system_prompt: Use # for headings", "`# for headings`"),
        ("system_prompt: ### Task", "`### Task`"),
        ("system_prompt: Put the answer after\n  #### please", "`#### please`"),
        ("workflow:\n  roles:\n  - name: a\n    prompt: Solve problem #1", "prompt ends before `#1`"),
        ("output: my run #2", "`#2`"),
        (r"system_prompt: 'Think.\n<answer>'", "a backslash and an n"),
        ("optimizer:\n  lr:\n  passes: 2", "line 3: lr has no value"),
        ("system_prompt: None", "write null"),
        ("chat_template_kwargs: {enable_thinking: 'false'}", "takes for true"),
        ("chat_template_kwargs: {style: {terse: no}}", "takes for true"),
        ("chat_template_kwargs: {persona: Be brief, be kind}", "`be kind` is an option without a value"),
    ] {
        with_line(line).says(&["warning: a.yaml", warning]);
    }
    DryRun::of(cohort(&["train", "quickstart", r#"reward={use: regex, pattern: "\bdone"}"#, "--dry-run"]))
        .says(&["warning: command line", r"\bdone"]);
    DryRun::of(cohort(&["train", "quickstart", r#"reward={use: regex, pattern: "\d+"}"#, "--dry-run"]))
        .says(&["reward is taken as text"]);
    dry_run(r"quickstart system_prompt=Think.\nAnswer.").says(&["a backslash and an n"]);
}

#[test]
fn text_that_is_written_rightly_draws_no_warning() {
    for (line, text) in [
        (r"system_prompt: 'In \boxed{} # now'", r"In \boxed{} # now"),
        (r"system_prompt: Is a \neq b?", r"Is a \neq b?"),
        (r#"system_prompt: "\\boxed{}\nnext\tthen" #1"#, "\\boxed{}\nnext\tthen"),
        ("system_prompt: |-\n  After #### it\n  # goes", "After #### it\n# goes"),
        ("system_prompt: Be brief.  # from the paper\n# the end\nseed: 1 #2", "Be brief."),
        ("system_prompt: no", "no"),
    ] {
        let run = with_line(line);
        assert_eq!(run.get("system_prompt"), text);
        assert_eq!(run.stderr, "");
    }
}

#[test]
fn words_for_a_switch_and_a_colon_without_a_space_are_read_as_meant() {
    for map in ["{x: no}", "{x: Off}", "{x:false}", "{x:no}", "{x=False}"] {
        let typed =
            DryRun::of(cohort(&["train", "quickstart", &format!("chat_template_kwargs={map}"), "--dry-run"]));
        for run in [typed, with_line(&format!("chat_template_kwargs: {map}"))] {
            assert_eq!(
                run.says(&["note: earlier versions"]).get("chat_template_kwargs"),
                &json!({"x": false})
            );
        }
    }
    let run = with_line("data: {shuffle: no, chat: off, answer: no}\nrollout: {prompts:3}\nbf16: no")
        .has("data.shuffle=false data.chat=false rollout.prompts=3 precision=f32");
    assert_eq!(run.get("data.answer"), "no");
    dry_run("quickstart data.shuffle=no algorithm.kl_ratio=yes")
        .has("data.shuffle=false algorithm.kl_ratio=true");
    let names = with_line("chat_template_kwargs: {axis: y, mode: 'on'}");
    assert_eq!(names.get("chat_template_kwargs"), &json!({"axis": "y", "mode": "on"}));
}

#[test]
fn a_runs_config_reads_back_exactly_and_warns_only_as_a_recipe() {
    let scratch = Scratch::new();
    let config = r#"# The settings of the Cohort run in this folder.
extends: quickstart
steps: 5
rollout.prompts: 3
system_prompt: "In \boxed{} #1\nneq"
chat_template_kwargs: {enable_thinking: "no"}"#;
    scratch.write("run/config.yaml", config);
    scratch.dry_run("run/config.yaml").says(&["warning: run/config.yaml: line 5"]);
    let run = scratch.dry_run("--resume run");
    assert_eq!(run.get("system_prompt"), "In \u{8}oxed{} #1\nneq");
    assert_eq!(run.get("chat_template_kwargs"), &json!({"enable_thinking": "no"}));
    assert_eq!(run.stderr, "");
}
