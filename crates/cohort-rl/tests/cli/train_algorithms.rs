//! What the algorithms ask of the loop, on-policy and off.

use serde_json::Value;

use crate::runs::{Run, column, numbers, workspace};
use crate::support::model;

fn kept(rows: &[&Value]) -> usize {
    rows.iter().filter(|row| row["kept"] == true).count()
}

#[test]
fn every_preset_takes_steps_with_a_gradient() {
    let scratch = workspace(12, 0);
    for preset in cohort_algo::PRESETS.iter() {
        let teacher =
            if preset.settings().needs_teacher() { crate::support::model("qwen3") } else { "null".into() };
        let run = scratch.train(preset.name, &format!("algorithm={} teacher={teacher}", preset.name));
        let norms = run.metric("grad_norm");
        assert!(norms.len() == 2 && norms.iter().all(|&norm| norm > 0.0), "{}: {norms:?}", preset.name);
    }
}

#[test]
fn mc_grpo_samples_one_more_and_drops_the_median() {
    let run = workspace(6, 0).train("run", "algorithm=mc_grpo rollout.group_size=2");
    for group in run.groups_of(1).into_iter().chain(run.groups_of(2)) {
        assert_eq!((group.len(), kept(&group)), (3, 2));
        let mut rewards = numbers(group.iter().copied(), "reward");
        rewards.sort_by(f64::total_cmp);
        assert_eq!(group.iter().find(|row| row["kept"] == false).unwrap()["reward"], rewards[1]);
    }
}

#[test]
fn cppo_never_runs_what_it_prunes_and_can_allocate_the_saving() {
    let scratch = workspace(12, 0);
    let cppo = "algorithm=cppo algorithm.prune_rate=0.75 algorithm.kl_coef=0.1 epochs=1";
    let allocated = scratch.train("allocated", cppo);
    assert_eq!((allocated.steps.len(), allocated.groups_of(1).len()), (1, 12));
    assert_eq!(kept(&allocated.rollouts_of(1)), 12);
    let plain = scratch.train("plain", &format!("{cppo} algorithm.allocation=false"));
    assert_eq!(plain.metric("trained_share"), [0.25; 4]);
}

#[test]
fn dynamic_sampling_replaces_groups_with_no_signal_up_to_a_limit() {
    let scratch = workspace(60, 0);
    let run =
        scratch.train("run", "algorithm=dapo rollout.group_size=2 rollout.max_tokens=2 rollout.retries=9");
    assert!(run.rollouts.len() > 12, "no group was replaced");
    for step in [1, 2] {
        let trained: Vec<_> = run.groups_of(step).into_iter().filter(|group| kept(group) > 0).collect();
        assert_eq!(trained.len(), 3);
        assert!(trained.iter().all(|group| group[0]["reward"] != group[1]["reward"]));
    }

    // A step then uses 9 prompts, so the epoch has 7 steps and not 20.
    let hopeless = "algorithm=dapo rollout.temperature=0 rollout.max_tokens=2 rollout.retries=2 epochs=1";
    let hopeless = scratch.train("hopeless", hopeless);
    assert_eq!(hopeless.metric("groups"), [9.0, 9.0, 9.0, 9.0, 9.0, 9.0, 6.0]);
    assert_eq!(
        (hopeless.metric("updates"), hopeless.metric("no_signal_share")),
        (vec![0.0; 7], vec![1.0; 7])
    );
}

#[test]
fn passes_and_minibatches_multiply_the_updates_and_later_ones_are_clipped() {
    let settings = "optimizer.passes=2 optimizer.minibatch_rows=5 optimizer.lr=1e-2";
    let run = workspace(6, 0).train("run", settings);
    assert_eq!((run.metric("updates"), run.metric("logprob_gap")), (vec![6.0; 2], vec![0.0; 2]));
    assert!(run.metric("clipped_share").iter().all(|&share| share > 0.0));
}

#[test]
fn kl_starts_at_zero_and_the_reference_is_held_only_for_it() {
    let scratch = workspace(6, 0);
    let plain = scratch.train("plain", "");
    assert_eq!(column(&plain.steps, "kl"), [Value::Null, Value::Null]);
    for (name, term) in [("loss", "algorithm.kl_coef=1"), ("reward", "algorithm.kl_reward_coef=1")] {
        let run = scratch.train(name, term);
        let kl = run.metric("kl");
        assert!(kl[0] == 0.0 && kl[1] > 0.0 && run.weights != plain.weights, "{kl:?}");
        assert_ne!(scratch.read(&format!("{name}/plan.json")), scratch.read("plain/plan.json"));
    }
}

#[test]
fn the_entropy_bonus_alone_raises_the_entropy() {
    let settings = "algorithm.entropy_coef=1 rollout.temperature=0 steps=6";
    let run = workspace(3, 0).train("run", settings);
    let entropy = run.metric("entropy");
    assert!(numbers(&run.rollouts, "advantage").iter().all(|&advantage| advantage == 0.0));
    assert!(entropy[5] > entropy[0], "{entropy:?}");
}

#[test]
fn a_gate_acts_only_on_stale_data() {
    let scratch = workspace(12, 0);
    let pair = |interval: usize| -> [Run; 2] {
        ["reinforce", "rec_two_side_nois"].map(|preset| {
            let settings = format!("algorithm={preset} sync.interval={interval} steps=6 optimizer.lr=3e-3");
            scratch.train(&format!("{preset}-{interval}"), &settings)
        })
    };
    let [ungated, gated] = pair(1);
    assert!(ungated.weights == gated.weights);
    let [ungated, gated] = pair(6);
    assert!(ungated.weights != gated.weights && ungated.rollouts_of(6) == gated.rollouts_of(6));
    let clipped = gated.metric("clipped_share");
    assert!(clipped[0] == 0.0 && clipped[5] > 0.0, "{clipped:?}");
}

#[test]
fn the_sampler_correction_recomputes_the_old_policy() {
    let scratch = workspace(12, 0);
    let corrected = "algorithm.correction=token_truncate optimizer.lr=1e-2";
    // On stale data the ratio to the recomputed policy is 1, so nothing is clipped.
    let stale = scratch.train("stale", &format!("{corrected} sync.interval=2"));
    assert_eq!(stale.metric("clipped_share"), [0.0; 2]);
    assert!(
        scratch.train("uncorrected", "optimizer.lr=1e-2 sync.interval=2").metric("clipped_share")[1] > 0.0
    );
    // On fresh data it is the sampler, also for the rows of later updates.
    let several = "optimizer.lr=1e-2 optimizer.passes=2 optimizer.minibatch_rows=5";
    assert!(
        scratch.train("a", &format!("{corrected} {several}")).weights == scratch.train("b", several).weights
    );
}

#[test]
fn each_batch_is_sampled_by_the_weights_that_the_schedule_names() {
    let scratch = workspace(12, 0);
    for (interval, offset, versions) in [
        (1, 0, [0, 1, 2, 3, 4, 5]),
        (4, 0, [0, 0, 0, 0, 4, 4]),
        (1, 2, [0, 0, 0, 1, 2, 3]),
        (2, 1, [0, 0, 0, 2, 2, 4]),
        (300, 199, [0; 6]),
    ] {
        let train = |steps: usize| {
            let name = format!("{interval}-{offset}-{steps}");
            let settings = format!("sync.interval={interval} sync.offset={offset} steps={steps}");
            (scratch.train(&name, &settings), name)
        };
        let (run, name) = train(6);
        let staleness: Vec<f64> =
            (0..6).zip(versions).map(|(done, version)| (done - version) as f64).collect();
        assert_eq!((run.metric("staleness"), run.metric("logprob_gap")), (staleness, vec![0.0; 6]));
        let files = scratch.path(name).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        assert_eq!(files.filter(|file| file.to_str().unwrap().starts_with(".unfinished-")).count(), 0);

        // A shorter run ends with the weights that must have sampled the last batch.
        let sampler = if versions[5] == 0 { model("qwen2") } else { train(versions[5]).1 + "/model" };
        let last = run.rollouts_of(6);
        assert_eq!(scratch.logprobs(&sampler, "", &last), column(last, "logprobs"));
    }
}
