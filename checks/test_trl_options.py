"""The options and defaults of the installed TRL, as `cohort train --dry-run` reads them."""

import dataclasses
import json
import subprocess
from fnmatch import fnmatch

import pytest
import yaml
from driver import BINARY, cohort
from trl import DatasetMixtureConfig, DistillationConfig, GRPOConfig, ModelConfig, ScriptArguments, SFTConfig

TASK = {
    "model_name_or_path": "m",
    "dataset_name": "some/data",
    "dataset_train_split": "train",
    "output_dir": "o",
}
GRPO = {"dialect": "trl", "reward_funcs": ["accuracy_reward"]}
TRAINERS = [
    pytest.param(GRPOConfig, GRPO | {"beta": 0.04}, id="grpo"),
    pytest.param(SFTConfig, {"algorithm": "sft"}, id="sft"),
    pytest.param(DistillationConfig, {"teacher_model_name_or_path": "some/teacher"}, id="distillation"),
]


def defaults(config):
    def default(field):
        return field.default_factory() if field.default is dataclasses.MISSING else field.default

    return {field.name: default(field) for field in dataclasses.fields(config) if field.init}


def resolved(folder, options):
    file = folder / "trl.yaml"
    file.write_text(json.dumps(options))
    return yaml.safe_load(cohort("train", "--config", str(file), "--dry-run"))


@pytest.mark.parametrize(("config", "sign"), TRAINERS)
def test_every_option_is_known_and_its_default_changes_nothing(tmp_path, config, sign):
    """So Cohort's defaults in the dialect are TRL's."""
    options = {}
    for part in [config, ModelConfig, ScriptArguments, DatasetMixtureConfig]:
        options |= defaults(part)
    # Unless it is asked for a number of steps, Cohort saves by the clock.
    del options["save_steps"]
    written_out = resolved(tmp_path, options | TASK | sign)
    left_out = resolved(tmp_path, TASK | sign)
    # TRL's `none` is a name for no tracker.
    assert written_out.pop("report_to") == ["none"]
    assert left_out.pop("report_to") == []
    # Unset, `data.text` means `text`.
    for settings in [written_out, left_out]:
        settings["data"]["text"] = settings["data"]["text"] or "text"
    assert written_out == left_out


# A value of each option that is no number or switch, or whose default is None.
OTHER_VALUES = {
    "lr_scheduler_type": "cosine",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    "optim": "adamw_8bit",
    "report_to": "wandb",
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "train_sampling_strategy": "sequential",
    "model_init_kwargs": {"revision": "v2"},
    "generation_kwargs": {"stop_strings": ["</answer>"]},
    "chat_template_kwargs": {"enable_thinking": False},
    "importance_sampling_level": "sequence",
    "scale_rewards": "batch",
    "loss_type": "dr_grpo",
    "vllm_importance_sampling_mode": "token_mask",
    "reward_weights": [0.5],
    "output_dir": "other",
    "bf16": False,
    "completion_only_loss": False,
    "max_steps": 16,
    "save_total_limit": 3,
    "min_p": 0.1,
    "top_p": 0.9,
    "adam_beta1": 0.8,
    "adam_beta2": 0.99,
    "generation_batch_size": 16,
}
# What TRL learns does not depend on these, or only together with an option that Cohort refuses.
MACHINERY = """
    *_full_eval accelerator_config activation_* auto_find_batch_size average_tokens_across_devices
    batch_eval_metrics cache_implementation cast_lm_head_to_fp32 dataloader_* dataset_num_proc ddp_* debug
    deepspeed disable_* do_predict do_train ds3_* enable_jit_checkpoint entropy_coef_* entropy_target
    eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_packing
    eval_use_gather_object fsdp* full_determinism gradient_checkpointing* hub_* ignore_data_skip include_*
    label_names length_column_name liger_* local_rank log_* logging_* num_completions_to_print pad_*
    padding_free parallelism_config per_device_eval_batch_size prediction_loss_only project ref_model_*
    remove_unused_columns restore_callback_* run_name save_on_each_node save_only_model
    skip_memory_metrics tf32 torch_* trackio_* transformers_* trust_remote_code use_cache use_liger_kernel
    use_transformers_* use_vllm vespo_* vllm_*
"""
# These are read only together with another option, as in TRL. SFT shuffles each epoch anyway.
CONDITIONAL = """
    do_eval greater_is_better max_tool_calling_iterations metric_for_best_model
    packing_strategy shuffle_dataset
"""
# At the values above.
NOTED = "data_seed fp16 optim push_to_hub router_aux_loss_coef"
REFUSED = """
    label_smoothing_factor model_init_kwargs neftune_noise_alpha optim_args optim_target_modules
    resume_from_checkpoint
"""
REFUSED_IN_GRPO = """
    multi_objective_aggregation off_policy_mask_threshold repetition_penalty sync_ref_model
    top_entropy_quantile train_sampling_strategy use_adaptive_entropy vllm_importance_sampling_clip_min
    vllm_structured_outputs_regex
"""
REFUSED_IN_SFT = "dataset_kwargs loss_type truncation_mode"


def other_value(name, default):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(default, bool):
        return not default
    if isinstance(default, int | float):
        return 2 * default or 2
    return "other" if isinstance(default, str) else 2


def outcome(folder, options, name, plain):
    """What became of the option `name`."""
    file = folder / "one.yaml"
    file.write_text(json.dumps(options))
    done = subprocess.run(
        [BINARY, "train", "--config", file, "--dry-run"], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        assert done.returncode == 2
        assert name in done.stderr.split("error:")[1], done.stderr
        assert "no such setting" not in done.stderr
        return "refused"
    if settings_in(done.stdout) != plain:
        return "honoured"
    return "noted" if f"note: {name}=" in done.stderr else "idle"


def settings_in(dry_run):
    return [line.rsplit(" # ", 1)[0].rstrip() for line in dry_run.splitlines()]


@pytest.mark.parametrize(
    ("config", "sign", "refused", "noted"),
    [
        pytest.param(GRPOConfig, GRPO, REFUSED + REFUSED_IN_GRPO, NOTED, id="grpo"),
        pytest.param(
            SFTConfig, {"dialect": "trl_sft"}, REFUSED + REFUSED_IN_SFT, f"{NOTED} eos_token", id="sft"
        ),
    ],
)
def test_no_option_that_matters_is_dropped_in_silence(tmp_path, config, sign, refused, noted):
    """Each option in turn gets a value other than its default."""
    usual = TASK | sign | {"eval_strategy": "steps", "data.test": "some/test"}
    (tmp_path / "usual.yaml").write_text(json.dumps(usual))
    plain = settings_in(cohort("train", "--config", str(tmp_path / "usual.yaml"), "--dry-run"))
    names = {"honoured": set(), "refused": set(), "noted": set(), "idle": set()}
    for name, default in defaults(config).items():
        options = usual | {name: other_value(name, default)}
        names[outcome(tmp_path, options, name, plain)].add(name)
    print({kind: len(found) for kind, found in names.items()})
    harmless = (MACHINERY + CONDITIONAL).split()
    assert {
        name for name in names["idle"] if not any(fnmatch(name, pattern) for pattern in harmless)
    } == set()
    assert names["refused"] == set(refused.split())
    assert names["noted"] == set(noted.split())
