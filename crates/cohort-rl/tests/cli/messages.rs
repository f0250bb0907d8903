//! What a newcomer reads after an ordinary mistake.

use crate::dry_run::refused;
use crate::runs::workspace;
use crate::support::Scratch;

#[test]
fn another_name_gets_no_hint_of_a_misspelling() {
    let scratch = Scratch::new();
    for line in [
        "quickstart actor_rollout_ref.rollout.top_a=1",
        "quickstart rollout.top_a=1",
        "quickstart rollout.min_tokens=1",
        "quickstart algorithm=ppo",
        "quickstart algorithm=dpo",
        "quickstart algorithm=gmpo",
        "quickstart algorithm.adv_estimator=ppo",
        "quickstart reward=bleu",
        "quickstart reward=matching_pairs",
        "quickstart workflow.env=doom",
        "ppo-gsm8k",
    ] {
        let said = scratch.try_dry_run(line).refused(&[]).stderr;
        assert!(!said.contains("did you mean"), "{line}: {said}");
    }
}

#[test]
fn a_mistake_is_answered_with_what_to_type() {
    for (line, fix) in [
        ("max_tokens=3", "rollout.max_tokens, sft.max_tokens or eval.max_tokens?"),
        ("rollout.temp=1", "did you mean rollout.temperature?"),
        ("lora.rnk=4", "did you mean lora.rank?"),
        ("lora.ranl=4", "did you mean lora.rank?"),
        ("save.kep=2", "did you mean save.keep?"),
        ("optimizer.rl=1", "did you mean optimizer.lr?"),
        ("sed=1", "did you mean seed?"),
        ("reward_clip=1", "did you mean algorithm.reward_clip?"),
        ("algorithm=distillation", "did you mean distill?"),
        ("reward=exact_match", "did you mean `exact`?"),
        ("reward=box", "did you mean `boxed`?"),
        ("reward=mth", "did you mean `math`?"),
        ("temp=1", "rollout.temperature"),
        ("dataset=d.jsonl", "data.train"),
        ("batch_size=4", "rollout.prompts"),
        ("lora=16", "lora.rank=VALUE"),
        ("data=d.jsonl", "data.train=VALUE"),
        ("steps 5", "steps=VALUE"),
        ("mine.yaml", "--config mine.yaml"),
        ("system_prompt=Be brief", "system_prompt='Be brief'"),
        ("reward=mine.py", "mine.py:FUNCTION"),
        ("reward=mine:score", "mine.py:score"),
    ] {
        refused(&format!("quickstart {line}"), &[fix]);
    }
    refused("mth", &["did you mean math?"]);
    let scratch = workspace(3, 0);
    scratch.run(&["generate", "quickstart", "What is 2 + 2?"]).refused(&["standard input"]);
    scratch.try_train("run", "model=small.gguf").refused(&["GGUF", "safetensors"]);
    scratch.run(&["export", "absent", "out"]).refused(&["absent does not exist"]);
}

#[test]
fn a_preview_rounds_its_rewards() {
    let scratch = workspace(3, 0);
    scratch.write("third.sh", "while read -r line; do echo 0.3333333333333333; done");
    let shown = scratch.try_train_with("run", "--preview", &["reward={command: [sh, third.sh]}"]).ok().stdout;
    assert!(shown.contains("reward: 0.333333\n") && !shown.contains("3333333"), "{shown}");
}

#[test]
fn a_hub_id_is_not_taken_for_a_command_unless_its_folder_is_there() {
    let scratch = workspace(3, 0);
    let reward = "reward=Owner/Reward-0.6B";
    let said = scratch.try_train("run", reward).refused(&["model on the hub", "file.py:function"]).stderr;
    assert!(!said.contains("cannot run"), "{said}");
    scratch.write("Owner/notes.txt", "");
    scratch.try_train("run", reward).refused(&["cannot run `Owner/Reward-0.6B`"]);
}

#[test]
#[ignore = "needs Python"]
fn a_missing_module_names_the_interpreter_and_how_to_choose_another() {
    let scratch = workspace(3, 0);
    let asked =
        std::process::Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    let interpreter = String::from_utf8(asked.unwrap().stdout).unwrap();
    let said = format!("{} finds no module `absent_package`", interpreter.trim());
    scratch.write("top.py", "import absent_package");
    scratch.write("late.py", "def score(completions):\n    import absent_package");
    scratch.write(
        "worded.py",
        "try: import absent_package\nexcept ImportError as e: raise OSError('no') from e",
    );
    for (number, setting) in [
        "reward=top.py:score",
        "reward=top.score",
        "reward=late.py:score",
        "reward=worded.py:score",
        "workflow.env=top.py:Game",
        "workflow.tools=top.py:add data.chat=true",
        "workflow.agent=top.py:run data.chat=true",
    ]
    .iter()
    .enumerate()
    {
        let output = scratch.try_train(&format!("run{number}"), &format!("steps=1 {setting}"));
        assert!(output.stderr.contains(&said) && output.stderr.contains("python=PATH"), "{}", output.stderr);
    }
}
