//! The choice of a device, and the binary on an emulated GPU.

use crate::runs::{train_args, workspace};
use crate::support::{Output, Scratch};

impl Scratch {
    /// `variables` are the emulator's.
    pub fn run_on_gpu(&self, args: &[impl AsRef<str>], variables: &[(&str, &str)]) -> Output {
        let mut command = self.command(&args.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        cohort_emulator::surround(&mut command, env!("CARGO_TARGET_TMPDIR")).envs(variables.iter().copied());
        Output::of(&mut command, b"")
    }

    /// Lets the first-use check pass beforehand, so that the emulator logs and counts the next run alone.
    fn with_checked_gpu(self) -> Self {
        self.run_on_gpu(&train_args("first", "steps=1 rollout.max_tokens=1"), &[]).ok();
        self
    }
}

#[test]
fn without_a_gpu_auto_says_that_it_took_the_cpu_and_cuda_says_what_to_do() {
    let scratch = workspace(3, 0);
    scratch.try_train("a", "steps=1").exits(0, &["on the CPU", "device=auto found no GPU"]);
    scratch.try_train("b", "device=cuda").refused(&["NVIDIA driver", "nvidia-smi", "device=cpu"]);
    let report = scratch.run(&["doctor", "--no-timing"]).ok().stdout;
    assert!(report.contains("f32: all 43 operations match") && report.contains("GPU: none"), "{report}");
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_steady_step_allocates_nothing_moves_no_weights_and_replays_its_decoding() {
    let scratch = workspace(9, 0).with_checked_gpu();
    // So narrow a clip would catch many tokens, if rounding could move an on-policy ratio.
    let settings =
        "steps=3 save.every=0 algorithm.clip_low=0.0001 algorithm.clip_high=0.0001 algorithm.kl_coef=0.1";
    scratch
        .run_on_gpu(&train_args("run", settings), &[("EMULATED_LOG", "log")])
        .exits(0, &["on Emulated GPU"]);
    let run = scratch.finished("run");
    assert_eq!(run.metric("clipped_share"), [0.0; 3]);
    assert!(run.metric("logprob_gap_mean").iter().all(|gap| (1e-3..0.05).contains(gap)));

    let log = String::from_utf8(scratch.read("log")).unwrap();
    let last_step: Vec<_> =
        log.split("update 0\n").nth(2).unwrap().lines().flat_map(|line| line.split_once(' ')).collect();
    let count = |wanted: &str| last_step.iter().filter(|(event, _)| *event == wanted).count();
    assert_eq!((count("allocate"), count("record")), (0, 0));
    assert!(count("replay") >= 5);
    // The smallest matrix has 42 x 42 weights.
    assert!(last_step.iter().all(|(_, bytes)| bytes.parse::<usize>().unwrap() < 42 * 42 * 2));
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_warm_start_and_a_teacher_work_on_a_gpu_as_on_the_cpu() {
    let scratch = workspace(9, 0);
    let teacher = crate::support::model("qwen3");
    let settings = format!(
        "precision=f32 warm_start.steps=1 algorithm.kl_coef=0.1 algorithm.teacher_coef=0.5 teacher={teacher}"
    );
    let on_cpu = scratch.train("cpu", &settings);
    scratch.run_on_gpu(&train_args("gpu", &settings), &[]).exits(0, &["parameters, on Emulated GPU"]);
    let on_gpu = scratch.finished("gpu");
    for name in ["loss", "grad_norm"] {
        for (found, expected) in on_gpu.metric(name).into_iter().zip(on_cpu.metric(name)) {
            assert!((found - expected).abs() <= 1e-3 * expected.abs(), "{name}: {found} {expected}");
        }
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn an_adapter_on_four_bits_trains_on_a_gpu_as_on_the_cpu() {
    let scratch = crate::quantized::with_wide_model("qwen3_moe");
    let settings = "model=base/model precision=f32 lora.rank=2 quantize=nf4";
    let on_cpu = scratch.train("cpu", settings);
    scratch.run_on_gpu(&train_args("gpu", settings), &[]).exits(0, &["in NF4", "on Emulated GPU"]);
    let on_gpu = scratch.finished("gpu");
    assert_eq!(on_gpu.metric("reward"), on_cpu.metric("reward"));
    for (on_gpu, on_cpu) in on_gpu.metric("grad_norm").into_iter().zip(on_cpu.metric("grad_norm")) {
        assert!((on_gpu / on_cpu - 1.0).abs() < 1e-4, "{on_gpu} and {on_cpu}");
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_run_moves_between_cpu_and_gpu_and_ends_as_on_the_cpu_alone() {
    for (name, settings) in [("whole", "precision=f32"), ("adapter", "precision=f32 lora.rank=2")] {
        let scratch = workspace(9, 0);
        let alone = scratch.train("alone", &format!("{settings} steps=3"));
        scratch.train(name, &format!("{settings} steps=1"));
        scratch.run_on_gpu(&["train", "--resume", name, "steps=2"], &[]).exits(0, &["on Emulated GPU"]);
        scratch.run(&["train", "--resume", name, "steps=3"]).exits(0, &["on the CPU"]);
        let moved = scratch.finished(name);
        assert_eq!(moved.metric("reward"), alone.metric("reward"));
        for (moved, alone) in moved.metric("grad_norm").into_iter().zip(alone.metric("grad_norm")) {
            assert!((moved / alone - 1.0).abs() < 1e-4, "{name}: {moved} and {alone}");
        }
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_broken_index_or_transpose_stops_the_run_and_is_named() {
    let scratch = workspace(3, 0);
    for (variable, operation) in [
        (
            ("EMULATED_EDIT", "own + row_of(half) < ends[slot]=>own + row_of(half) <= ends[slot]"),
            "tree_attention",
        ),
        (("EMULATED_EDIT", "of_lane(factor, i) * values[i]=>values[i]"), "paged_attention"),
        (("EMULATED_IGNORE_TRANSPOSE", "1"), "linear"),
    ] {
        let output = scratch.run_on_gpu(&train_args(operation, ""), &[variable]);
        output.exits(1, &[&format!("computes wrongly: {operation} is off by"), "device=cpu"]);
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_gpu_that_cannot_be_used_is_explained() {
    let scratch = workspace(3, 0);
    for (i, (variable, words)) in [
        (("EMULATED_DRIVER", "11080"), ["CUDA 11.8", "driver 525"]),
        (("EMULATED_CAPABILITY", "75"), ["capability 7.5", "CUDA_VISIBLE_DEVICES"]),
    ]
    .into_iter()
    .enumerate()
    {
        scratch.run_on_gpu(&train_args(&format!("cuda-{i}"), "device=cuda"), &[variable]).refused(&words);
        let auto = scratch.run_on_gpu(&train_args(&format!("auto-{i}"), "steps=1"), &[variable]);
        auto.exits(0, &["the GPU is not used", words[0], "on the CPU"]);
    }
    scratch.run_on_gpu(&train_args("full", ""), &[("EMULATED_MEGABYTES", "500")]).refused(&[
        "too small",
        "GPU",
        "LoRA",
    ]);
    let for_cuda_12 = [("EMULATED_DRIVER", "12040"), ("PATH", "")];
    let output = scratch.run_on_gpu(&train_args("bare", "device=cuda"), &for_cuda_12);
    output
        .refused(&["libnvrtc.so.12 was not found", "pip install nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12"]);
}

#[test]
#[ignore = "needs Linux and g++"]
fn an_old_toolkit_does_not_hide_libraries_that_know_the_gpu() {
    let scratch = workspace(3, 0);
    let new = cohort_emulator::folder(env!("CARGO_TARGET_TMPDIR"));
    let old = new.join(cohort_emulator::OLD_TOOLKIT);
    // Without a PATH, no Python's packages are found. So small a GPU ends the run once it has its libraries.
    let plan_for = |capability| {
        let variables = [
            ("LD_LIBRARY_PATH", old.to_str().unwrap()),
            ("CONDA_PREFIX", "conda"),
            ("PATH", ""),
            ("EMULATED_CAPABILITY", capability),
            ("EMULATED_MEGABYTES", "500"),
        ];
        scratch.run_on_gpu(&train_args("run", "device=cuda"), &variables)
    };
    let install =
        |name: &str| scratch.write(&format!("conda/lib/{name}"), std::fs::read(new.join(name)).unwrap());
    plan_for("90").refused(&["too small"]);
    plan_for("120").refused(&["NVRTC 12.4", "capability 12.0", "pip install --upgrade"]);
    install("libnvrtc.so.13");
    plan_for("120").refused(&["cuBLAS 12.4", "capability 12.0", "pip install --upgrade"]);
    install("libcublasLt.so.13");
    plan_for("120").refused(&["too small"]);
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_memory_setting_leaves_the_head_room() {
    let scratch = workspace(3, 0);
    // The least plan takes a little over 0.8 GB.
    let gpu = [("EMULATED_MEGABYTES", "830")];
    let output = scratch.run_on_gpu(&train_args("full", "memory=830MB"), &gpu);
    output.refused(&["note: the budget is 0.79 GB", "too small", "may take 95%"]);
    let lowered =
        scratch.run_on_gpu(&train_args("lowered", "memory=700MB"), &gpu).refused(&["0.7 GB is too small"]);
    assert!(!lowered.stderr.contains("the budget is"), "{}", lowered.stderr);
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_gpu_that_fails_in_mid_run_leaves_the_last_checkpoint_whole() {
    let scratch = workspace(9, 0).with_checked_gpu();
    let output = scratch.run_on_gpu(&train_args("run", "steps=3 save.every=1"), &[("EMULATED_FAILURE", "2")]);
    output.exits(1, &["the GPU failed", "ILLEGAL_ADDRESS", "cohort doctor"]);
    scratch.run_on_gpu(&["train", "--resume", "run"], &[]).exits(0, &["step 1"]);
    scratch.run_on_gpu(&train_args("whole", "steps=3"), &[]).ok();
    assert!(scratch.finished("run").weights == scratch.finished("whole").weights);
}
