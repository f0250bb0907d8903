//! Rewards as other trainers name and tune them.

use crate::dry_run::{dry_run, refused};
use crate::runs::workspace;

const TRL: &str = "--model_name_or_path m --dataset_name some/data --reward_funcs";

#[test]
fn trls_script_has_its_rewards_by_name() {
    dry_run(&format!("{TRL} reasoning_accuracy_reward think_format_reward get_soft_overlong_punishment a.b.c")).has(
        "reward.0=trl_reasoning_accuracy reward.1=trl_think_format reward.2.use=trl_soft_overlong reward.3=a.b.c
         reward.2.max_completion_len=1280 reward.2.soft_punish_cache=256 eval.metric=trl_reasoning_accuracy
         data.chat=false",
    );
}

#[test]
fn open_r1s_options_tune_the_rewards_that_are_listed() {
    dry_run(&format!("{TRL} accuracy format tag_count length"))
        .has("reward=[math,open_r1_format,open_r1_tag_count,open_r1_length]");
    dry_run(&format!(
        "{TRL} cosine soft_overlong_punishment --cosine_max_len 512 --cosine_min_value_wrong -1 \
         --soft_punish_cache 9 --repetition_n_grams 4"
    ))
    .has(
        "reward.0.use=open_r1_cosine reward.0.max_len=512 reward.0.min_value_wrong=-1 data.chat=auto
         reward.1.max_completion_len=16384 reward.1.soft_punish_cache=9",
    )
    .says(&["no effect here: repetition_n_grams."]);
    refused(&format!("{TRL} accuracy ioi_code"), &["ioi_code runs code in a remote sandbox"]);
    refused(&format!("{TRL} accuracy --max_completion_len 9"), &["did you mean max_completion_length"]);
}

#[test]
fn verls_reward_kwargs_become_the_functions() {
    let kwargs = "+custom_reward_function.reward_kwargs";
    dry_run(&format!(
        "quickstart custom_reward_function.path=r.py {kwargs}.strict=True {kwargs}.limits.low=0.5"
    ))
    .has("reward.0.use=r.py:compute_score reward.0.kwargs.strict=true reward.0.kwargs.limits.low=0.5");
}

#[test]
#[ignore = "needs Python"]
fn a_dotted_path_names_a_function_or_a_class_in_a_package() {
    let scratch = workspace(3, 0);
    scratch.write("mine/prices.py", "PRICE = 3");
    let source = "
from .prices import PRICE
def score(completions, times): return [PRICE * times] * len(completions)
class Game:
    def reset(self, task): return task['question']
    def step(self, reply): return '', PRICE, True, {}";
    scratch.write("mine/task.py", source);
    let reward = "reward={use: mine.task.score, kwargs: {times: 2}}";
    scratch.try_train_with("run", "steps=1 workflow.env=mine.task.Game workflow.workers=1", &[reward]).ok();
    assert_eq!(scratch.finished("run").metric("reward"), [9.0]);
    scratch.try_train("a", "reward=mien.task.score").refused(&["finds no module `mien`", "python=PATH"]);
    scratch
        .try_train("b", "reward=mine.task.scores")
        .refused(&["mine.task has no function `scores`; it has: score"]);
    scratch.try_train("c", "reward=judge.sh").refused(&["there is no reward `judge.sh`"]);
}
