//! Several ranks against one: under a real `mpirun`, and on emulated GPUs.

use std::fs::DirEntry;
use std::io;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::outlasting::{VARIED, assert_sound};
use crate::resume::with_wide_model;
use crate::runs::{Run, column, train_args, workspace};
use crate::support::{Output, Scratch, model};
use crate::workflows::{CHAIN, DOORS};

const USUAL: &str = "precision=f32 rollout.prompts=5 data.test=test.jsonl";
const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 120 --mca pml ob1";
const ONE_HOST: &str = "--mca btl self,vader --mca oob_tcp_if_include lo";

impl Scratch {
    /// `launcher` and then the binary, in the binary's usual surroundings. Each rank leaves its id in `rank-N`.
    fn launched(&self, launcher: &str, args: &[String]) -> Command {
        let cohort = self.command(&[]);
        let mut words = launcher.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        let script = r#"echo $$ >rank-$OMPI_COMM_WORLD_RANK; 2>/dev/null . ./on-rank-$OMPI_COMM_WORLD_RANK; exec "$@" $MORE"#;
        command.args(words).args(["bash", "-c", script, "-"]);
        command.arg(cohort.get_program()).args(args).current_dir(self.path(""));
        command.envs(cohort.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    fn on_ranks(&self, ranks: usize, args: &[String]) -> Output {
        Output::of(&mut self.launched(&format!("{MPIRUN} {ONE_HOST} -n {ranks}"), args), b"")
    }

    /// Shell commands that one rank runs first. `MORE` holds further arguments for it.
    fn before_rank(&self, rank: usize, commands: &str) {
        self.write(&format!("on-rank-{rank}"), commands);
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

#[track_caller]
fn assert_agree(name: &str, ours: &Run, alone: &Run) {
    for field in ["task", "completion_ids", "advantage", "kept"] {
        assert_eq!(column(&ours.rollouts, field), column(&alone.rollouts, field), "{name}: {field}");
    }
    assert_eq!(column(&ours.evaluations, "eval_reward"), column(&alone.evaluations, "eval_reward"), "{name}");
    assert!(alone.metric("grad_norm")[0] > 0.0);
    for metric in ["grad_norm", "entropy", "trained_share"] {
        let errors = ours
            .metric(metric)
            .into_iter()
            .zip(alone.metric(metric))
            .map(|(a, b)| (a - b).abs() / b.max(1e-9));
        let worst = errors.fold(0.0, f64::max);
        println!("{name}: {metric} differs by {worst:.1e}");
        assert!(worst < 1e-4, "{name}: {metric}");
    }
}

#[test]
fn a_launch_that_cannot_be_joined_is_refused_and_devices_mean_nothing_on_the_cpu() {
    let scratch = workspace(3, 0);
    let mut copy = scratch.command(&[]);
    copy.args(train_args("run", "")).env("SLURM_STEP_NUM_TASKS", "4");
    let fix = if cfg!(feature = "mpi") { "--mpi=pmix" } else { "--features mpi" };
    Output::of(&mut copy, b"").refused(&["4 ranks", fix]);
    assert!(!scratch.path("run").exists());
    scratch.try_train("run", "steps=1 --num_processes 2").exits(0, &["devices=2 counts GPUs"]);
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn two_and_three_ranks_learn_as_one_does() {
    let stale = "sync.interval=2 sync.offset=1 steps=4 optimizer.minibatch_rows=8 optimizer.passes=2";
    for (settings, more) in [
        ("algorithm=grpo algorithm.kl_coef=0.1 save.best=true", &[][..]),
        ("algorithm=mc_grpo", &[]),
        ("algorithm=cppo", &[]),
        ("algorithm=dapo rollout.group_size=2", &[]),
        ("", &[CHAIN]),
        (&format!("model={}", model("qwen3_5_moe_text")), &[]),
        (&format!("{DOORS} data.test=builtin:seeds rollout.prompts=2 eval.limit=2"), &[]),
        (&format!("lora.rank=2 algorithm.correction=token_truncate {stale}"), &[]),
    ] {
        let scratch = workspace(30, 4);
        let runs = [1, 2, 3].map(|ranks| {
            let name = format!("on-{ranks}");
            let more = more.iter().map(|&word| word.to_owned()).collect();
            let output = scratch
                .on_ranks(ranks, &[train_args(&name, &format!("{USUAL} {settings}")), more].concat())
                .ok();
            assert_eq!(
                (output.stderr.matches("memory: ").count(), output.stdout.matches("Trained").count()),
                (1, 1)
            );
            scratch.finished(&name)
        });
        runs[1..].iter().for_each(|run| assert_agree(&format!("{settings} {more:?}"), run, &runs[0]));
    }
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn ranks_share_the_optimiser_and_an_evaluation() {
    let scratch = workspace(7, 5);
    let bytes = [1, 2].map(|ranks| {
        scratch.on_ranks(ranks, &train_args(&format!("on-{ranks}"), USUAL)).ok();
        let plan: Value = serde_json::from_slice(&scratch.read(&format!("on-{ranks}/plan.json"))).unwrap();
        plan["optimizer_bytes"].as_f64().unwrap()
    });
    assert!((bytes[1] / bytes[0] - 0.5).abs() < 0.01);
    let evaluate = |ranks| scratch.on_ranks(ranks, &words("eval on-2 eval.samples=3 --json")).ok().lines();
    assert_eq!(evaluate(3), evaluate(1));
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn a_killed_rank_ends_all_and_the_run_goes_on_with_another_number() {
    let scratch = workspace(30, 4);
    let settings = format!("{USUAL} steps=12 save.every=1 sync.offset=1");
    let alone = scratch.train("alone", &settings);
    for (name, victim, then) in [("mid-step", 1, 3), ("mid-save", 0, 1)] {
        let is_third_or_later =
            |entry: io::Result<DirEntry>| entry.is_ok_and(|entry| entry.file_name().as_os_str() >= "step-3");
        let is_saving = || {
            let mut entries = scratch.path(name).read_dir().into_iter().flatten().flatten();
            entries.any(|entry| entry.path().join("new/weights.safetensors").exists())
        };
        let mut command =
            scratch.launched(&format!("{MPIRUN} {ONE_HOST} -n 2"), &train_args(name, &settings));
        let mut run = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let signal = |signal: &str| {
            let id = String::from_utf8(scratch.read(&format!("rank-{victim}"))).unwrap();
            assert!(Command::new("kill").args([signal, id.trim()]).status().unwrap().success());
        };
        // It is stopped for a look, since the moment may pass before a signal arrives.
        let is_time = || {
            scratch.path(name).join("checkpoints").read_dir().is_ok_and(|mut all| all.any(is_third_or_later))
                && is_saving() == (name == "mid-save")
        };
        loop {
            assert!(run.try_wait().unwrap().is_none(), "{name}: the run ended first");
            if is_time() {
                signal("-STOP");
                if is_time() {
                    break;
                }
                signal("-CONT");
            }
        }
        signal("-KILL");
        // After a hang, mpirun's own time-out would give another status.
        assert_eq!(run.wait().unwrap().code(), Some(128 + 9));

        let resumed = scratch.on_ranks(then, &words(&format!("train --resume {name}")));
        assert!(!resumed.exits(0, &["resuming after step"]).stderr.contains("step 3/12"));
        assert_agree(name, &scratch.finished(name), &alone);
    }
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn a_disagreement_or_an_error_on_one_rank_ends_all_and_is_shown_once() {
    let scratch = workspace(7, 4);
    scratch.train("trained", "precision=f32");
    for name in ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        scratch.write(
            &format!("trained/model/{name}"),
            std::fs::read(format!("{}/{name}", model("qwen2"))).unwrap(),
        );
    }
    scratch.write("other.jsonl", scratch.read("test.jsonl"));
    for (more, message) in [
        ("seed=1", "seed: 0 on rank 0, but 1 on rank 1"),
        ("data.train=other.jsonl", "the checksum of data.train"),
        (&format!("model={}", model("llama")), "the checksum of config.json"),
        ("model=trained/model", "the checksum of the model's weights"),
        ("--dry-run", "the same command"),
        ("data.train=absent.jsonl", "error: on rank 1: "),
        ("sede=1", "did you mean seed?"),
    ] {
        scratch.before_rank(1, &format!("MORE={more}"));
        let output = scratch.on_ranks(3, &train_args("run", "")).refused(&[message]);
        assert_eq!(output.stderr.matches("error: ").count(), 1, "{}", output.stderr);
        assert!(!scratch.path("run").exists());
    }
}

#[test]
#[ignore = "needs mpirun, --features mpi and Python"]
fn a_reward_is_judged_over_all_ranks() {
    let scratch = workspace(2, 0);
    let reward = "def reward(completions, parity, **_):\n    return [len(str(c)) % 3 / (1 - parity[0]) for c in completions]\n";
    scratch.write("reward.py", reward);
    let args = |name| train_args(name, "steps=5 data.shuffle=false reward=reward.py:reward");
    scratch.on_ranks(2, &args("run")).exits(0, &["ZeroDivisionError"]);
    scratch.write("other/reward.py", reward.replace('3', "4"));
    scratch.before_rank(1, "MORE=reward=other/reward.py:reward");
    scratch.on_ranks(2, &args("differing")).refused(&["reward: ", "checksum"]);
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn an_interruption_of_one_rank_saves_the_run() {
    let scratch = workspace(7, 0);
    scratch.before_rank(1, "(until [ -s run/metrics.jsonl ]; do sleep 0.05; done; kill -TERM $$) &");
    scratch
        .on_ranks(2, &train_args("run", "steps=100000 sync.interval=40"))
        .exits(130, &["to go on: cohort train --resume"]);
    let steps = scratch.finished("run").steps.len();
    assert!(scratch.path(format!("run/checkpoints/step-{steps}")).exists());
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn a_rank_that_is_bound_to_one_core_is_warned() {
    let scratch = workspace(3, 0);
    scratch.before_rank(1, "taskset -pc $(taskset -pc $$ | grep -o '[0-9]*$') $$");
    let output = scratch.on_ranks(2, &train_args("run", "steps=1")).ok();
    let has_more_cores = sysinfo::System::physical_core_count() > Some(1);
    assert_eq!(output.stderr.contains("rank 1 is bound to one core"), has_more_cores, "{}", output.stderr);
}

/// Two network namespaces with a link between them. They are this test's own, and reach nothing else.
struct Hosts([String; 2]);

impl Hosts {
    fn new() -> Self {
        let hosts = Self([1, 2].map(|host| format!("cohort-test-{}-{host}", std::process::id())));
        let [a, b] = &hosts.0;
        ip(&format!("netns add {a}"));
        ip(&format!("netns add {b}"));
        ip(&format!("link add wire netns {a} type veth peer name wire netns {b}"));
        for (host, name) in (1..).zip(&hosts.0) {
            for words in
                [&format!("address add 192.0.2.{host}/24 dev wire"), "link set wire up", "link set lo up"]
            {
                ip(&format!("-n {name} {words}"));
            }
        }
        hosts
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}

fn ip(arguments: &str) -> String {
    Output::of(Command::new("ip").args(words(arguments)), b"").ok().stdout
}

#[test]
#[ignore = "needs mpirun and --features mpi, and root for network namespaces"]
fn two_hosts_over_tcp_give_what_one_host_gives() {
    let scratch = workspace(30, 4);
    let hosts = Hosts::new();
    let [a, b] = &hosts.0;
    // In the place of ssh.
    scratch
        .write("enter", format!("shift; exec ip netns exec {b} unshare --uts sh -c \"hostname second; $*\""));
    let launcher = format!(
        "ip netns exec {a} {MPIRUN} --host 192.0.2.1,192.0.2.2 -n 2 --mca btl self,tcp --mca btl_tcp_if_include wire \
         --mca oob_tcp_if_include wire"
    );
    let mut command = scratch.launched(&launcher, &train_args("apart", USUAL));
    Output::of(command.env("OMPI_MCA_plm_rsh_agent", format!("sh {}", scratch.path("enter").display())), b"")
        .ok();
    scratch.on_ranks(2, &train_args("together", USUAL)).ok();

    let apart = scratch.finished("apart");
    let together = scratch.finished("together");
    assert!(apart.weights == together.weights && apart.rollouts == together.rollouts);
    let link: Value = serde_json::from_str(&ip(&format!("-n {b} -s -j link show wire"))).unwrap();
    assert!(link[0]["stats64"]["tx"]["bytes"].as_u64().unwrap() > apart.weights.len() as u64);
}

#[test]
#[ignore = "needs Linux and g++"]
fn several_gpus_learn_as_the_cpu_does() {
    let scratch = workspace(30, 4);
    let gpus = [("EMULATED_GPUS", "3")];
    for (devices, settings) in [(2, "algorithm.kl_coef=0.1"), (3, "algorithm=cppo lora.rank=2")] {
        let name = format!("on-{devices}");
        let settings = format!("{USUAL} {settings}");
        let output = scratch.run_on_gpu(&train_args(&name, &format!("{settings} devices={devices}")), &gpus);
        assert_eq!(
            output.ok().stderr.matches(&format!("{devices} ranks, the first on Emulated GPU")).count(),
            1
        );
        assert_agree(&name, &scratch.finished(&name), &scratch.train(&format!("alone-{devices}"), &settings));
    }
    scratch.run_on_gpu(&train_args("many", "devices=4"), &gpus).refused(&["shows 3 GPUs"]);

    let failing = [("EMULATED_GPUS", "2"), ("EMULATED_FAILURE", "3")];
    let output =
        scratch.run_on_gpu(&train_args("failed", "precision=f32 devices=2 steps=3 save.every=1"), &failing);
    assert_eq!(output.exits(1, &["the GPU failed"]).stderr.matches("error: ").count(), 1);
    scratch.run(&["train", "--resume", "failed"]).exits(0, &["resuming after step 1"]);
}

#[test]
#[ignore = "needs Linux and g++"]
fn ranks_start_from_the_same_random_weights_or_checkpoint_as_one_does() {
    let scratch = workspace(30, 4);
    scratch.train("lora", "lora.rank=2");
    for (name, start) in [("random", "init=random"), ("merged", "model=lora/checkpoints/step-2")] {
        let settings = format!("{USUAL} {start} algorithm.kl_coef=0.1");
        scratch
            .run_on_gpu(&train_args(name, &format!("{settings} devices=3")), &[("EMULATED_GPUS", "3")])
            .ok();
        assert_agree(name, &scratch.finished(name), &scratch.train(&format!("{name}-alone"), &settings));
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_network_fault_ends_every_rank_with_a_message() {
    let scratch = workspace(30, 0);
    let train = |name: &str, fault: &str, seconds: &str| {
        let variables =
            [("EMULATED_GPUS", "2"), ("EMULATED_NCCL_FAULT", fault), ("COHORT_NCCL_TIMEOUT", seconds)];
        scratch.run_on_gpu(&train_args(name, "precision=f32 devices=2 steps=3 save.every=1"), &variables)
    };
    let aborted = "NCCL is aborted";
    let summing = "failed to sum their gradients";
    train("error", "error", "600").exits(1, &["error: on rank 1", summing, "network error", aborted]);
    train("stall", "stall", "4").exits(1, &[summing, "no answer within 4 seconds", aborted]);
    train("call", "call", "4").exits(1, &[summing, "no answer within 4 seconds"]);
    train("join", "join", "1").exits(1, &["failed to connect", "COHORT_NCCL_TIMEOUT"]);
    train("typo", "error", "5m").refused(&["COHORT_NCCL_TIMEOUT", "seconds"]);
    scratch.run(&["train", "--resume", "stall"]).exits(0, &["resuming after step 1"]);
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn under_mpi_a_network_fault_that_one_rank_notices_ends_all() {
    let scratch = workspace(30, 4);
    let mut command = scratch.launched(&format!("{MPIRUN} {ONE_HOST} -n 2"), &train_args("run", USUAL));
    cohort_emulator::surround(&mut command, env!("CARGO_TARGET_TMPDIR"))
        .envs([("EMULATED_GPUS", "2"), ("EMULATED_NCCL_FAULT", "error")]);
    // After a hang, mpirun's own time-out would give another status.
    Output::of(&mut command, b"").exits(1, &["error: on rank 1", "network error"]);
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn under_mpi_each_rank_takes_a_gpu_and_nccl_carries_the_gradients() {
    let scratch = workspace(30, 4);
    let mut command = scratch.launched(&format!("{MPIRUN} {ONE_HOST} -n 2"), &train_args("ranks", USUAL));
    cohort_emulator::surround(&mut command, env!("CARGO_TARGET_TMPDIR")).env("EMULATED_GPUS", "2");
    Output::of(&mut command, b"").exits(0, &["2 ranks, the first on Emulated GPU"]);
    Output::of(command.env("EMULATED_GPUS", "1").arg("output=shared"), b"")
        .refused(&["2 ranks would share 1 GPU"]);
    assert_agree("GPUs under MPI", &scratch.finished("ranks"), &scratch.train("alone", USUAL));
}

/// Each group must be trained on the rank that has its routes, also when it has waited in the queue.
#[test]
#[ignore = "needs Linux and g++"]
fn gpus_replay_the_routing_of_stale_batches_as_one_does() {
    let scratch = workspace(30, 4);
    let settings = format!("{USUAL} model={} sync.interval=3 steps=3 optimizer.lr=0.02", model("granitemoe"));
    let [one, two] = [1, 2].map(|devices| {
        let name = format!("on-{devices}");
        let args = train_args(&name, &format!("{settings} devices={devices}"));
        scratch.run_on_gpu(&args, &[("EMULATED_GPUS", "2")]).ok();
        scratch.finished(&name)
    });
    assert_agree("two GPUs", &two, &one);
    // On the CPU the trainer chooses for itself, which shows once the weights have moved on.
    let by_own_choice = scratch.train("cpu", &settings).metric("grad_norm");
    let differs = |step: usize| (by_own_choice[step] / one.metric("grad_norm")[step] - 1.0).abs() > 1e-3;
    assert!(!differs(0) && (differs(1) || differs(2)), "{by_own_choice:?}");
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn ranks_let_rollouts_outlast_a_step_and_go_on_with_another_number() {
    let doors = format!("{DOORS} data.limit=11 data.test=builtin:seeds eval.limit=2 rollout.max_tokens=8");
    for settings in ["", "algorithm=dapo rollout.group_size=2", &doors] {
        let scratch = workspace(11, 4);
        let settings = format!("{VARIED} epochs=1.5 data.test=test.jsonl eval.every=3 {settings}");
        scratch.on_ranks(2, &train_args("run", &settings)).ok();
        scratch.on_ranks(3, &words("train --resume run epochs=3")).ok();
        assert_sound(&scratch.finished("run"), 11, 3);
    }
}

#[test]
#[ignore = "needs mpirun and --features mpi"]
fn each_rank_writes_its_share_of_a_checkpoint_while_the_run_goes_on() {
    let scratch = workspace(7, 0);
    let settings = format!("{} precision=f32 save.every=1 save.keep=3 steps=3", with_wide_model(&scratch));
    let alone = scratch.train("alone", &settings);
    scratch.on_ranks(3, &train_args("shared", &settings)).ok();
    std::fs::remove_dir_all(scratch.path("shared/checkpoints/step-3")).unwrap();
    assert!(!scratch.resume("shared", "").exits(0, &["resuming after step 2"]).stderr.contains("damaged"));
    assert_agree("resumed", &scratch.finished("shared"), &alone);
}

#[test]
#[ignore = "needs mpirun, --features mpi and root"]
fn the_leader_writes_a_checkpoint_alone_if_another_rank_cannot_see_the_folder() {
    let scratch = workspace(7, 0);
    scratch.write("runs/keep", "");
    scratch.before_rank(1, r#"set -- unshare --mount sh -c 'mount -t tmpfs none runs && exec "$@"' - "$@""#);
    scratch.on_ranks(2, &train_args("runs/apart", "precision=f32")).ok();
    scratch.before_rank(1, "");
    scratch.on_ranks(2, &train_args("runs/together", "precision=f32")).ok();
    let [apart, together] = ["apart", "together"].map(|run| {
        let manifest = scratch.read(&format!("runs/{run}/checkpoints/step-2/manifest.json"));
        let checksums = &serde_json::from_slice::<Value>(&manifest).unwrap()["files"];
        ["weights", "adam_mean", "adam_variance"]
            .map(|name| checksums[format!("{name}.safetensors")].as_u64().unwrap())
    });
    assert_eq!(apart, together);
    assert!(!scratch.resume("runs/apart", "steps=3").ok().stderr.contains("damaged"));
}

#[test]
#[ignore = "needs Linux and g++"]
fn gpus_let_rollouts_with_experts_outlast_a_step() {
    let scratch = workspace(7, 0);
    let settings = format!("{VARIED} model={} rollout.max_tokens=12 epochs=2 devices=2", model("granitemoe"));
    scratch.run_on_gpu(&train_args("run", &settings), &[("EMULATED_GPUS", "2")]).ok();
    let run = scratch.finished("run");
    assert_sound(&run, 7, 2);
    assert!(run.metric("logprob_gap").iter().all(|&gap| gap < 1e-3));
}
