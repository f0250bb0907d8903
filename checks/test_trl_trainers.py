"""`cohort.trl`, beside TRL itself wherever a result does not depend on random draws."""

import dataclasses
import datetime
import inspect
import json
import signal
import sys
from pathlib import Path

import driver
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

import cohort
import cohort.trl
from cohort.trl import _loaded

MODEL = str(driver.TINY_MODELS / "llama")
BOTH = {"theirs": trl, "ours": cohort.trl}
PLAIN = {"bf16": False, "use_cpu": True, "logging_steps": 1, "disable_tqdm": True, "learning_rate": 1e-3}
SHORT = {**PLAIN, "num_generations": 4, "max_completion_length": 6, "max_steps": 4}
CHATS = [
    {"messages": [{"role": "user", "content": f"{n} + {n}?"}, {"role": "assistant", "content": str(2 * n)}]}
    for n in range(4)
]
NOTES = [{"note": note, "system": "unread"} for note in ("a b", " c\n", "d e f<|end_of_turn|>", "g")]
# `choices` and two columns for the answer would mean something to Cohort's own reading of data.
TASKS = Dataset.from_list(
    [
        {
            "prompt": chat["messages"][:1],
            "choices": ["a", "b"],
            "answer": None,
            "gold": datetime.date(2020, 1, 2),
        }
        for chat in CHATS
    ]
)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_model(name=MODEL):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def by_length(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


def grpo(api=cohort.trl, options=None, **arguments):
    args = api.GRPOConfig(**{"output_dir": "out", **SHORT, **(options or {})})
    usual = {"model": MODEL, "reward_funcs": by_length, "train_dataset": TASKS}
    return api.GRPOTrainer(args=args, **{**usual, **arguments})


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def saved(folder):
    (file,) = Path(folder).glob("*.safetensors")
    # transformers does not keep Qwen3.5's head that guesses ahead.
    return {name: tensor for name, tensor in load_file(file).items() if not name.startswith("mtp.")}


@pytest.mark.parametrize("name", ["GRPO", "SFT"])
def test_the_configs_and_constructors_take_what_trls_do(name):
    def defaults(api):
        fields = dataclasses.fields(getattr(api, f"{name}Config"))
        made = {field.name: field.default_factory for field in fields if field.default is dataclasses.MISSING}
        return {field.name: made[field.name]() if field.name in made else field.default for field in fields}

    assert defaults(trl).items() <= defaults(cohort.trl).items()
    theirs, ours = (inspect.signature(getattr(api, f"{name}Trainer")).parameters for api in BOTH.values())
    assert [(one.name, one.default) for one in ours.values()] == [
        (one.name, one.default) for one in theirs.values()
    ]


def test_a_parser_fills_a_subclass_of_a_config_and_a_script_of_trls_kind_runs(capsys):
    @dataclasses.dataclass
    class Mine(cohort.trl.GRPOConfig):
        system_prompt: str = "unread"

    Path("recipe.yaml").write_text(
        "report_to: []\nmax_completion_length: 4\nsystem_prompt: mine\nmax_steps: 9"
    )
    words = [
        "--config",
        "recipe.yaml",
        "--max_steps=1",
        "--bf16=false",
        '--model_init_kwargs={"dtype": "float32"}',
    ]
    args, _ = trl.TrlParser((Mine, trl.ModelConfig)).parse_args_and_config(words)
    assert (args.system_prompt, args.model_init_kwargs) == ("mine", {"dtype": "float32"})
    with args.main_process_first():
        trainer = cohort.trl.GRPOTrainer(MODEL, by_length, args, TASKS)
    trainer.accelerator.print(
        trainer.train().global_step, args.device, args.to_dict()["max_completion_length"]
    )
    assert capsys.readouterr().out == "1 cpu 4\n"
    config = Path("trainer_output/config.yaml").read_text()
    assert "precision: f32" in config
    assert "every: 500" in config


@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.1, "loss_type": "grpo"}, {"loss_type": "dr_grpo"}], ids=str
)
def test_trl_learns_the_same_weights_from_the_same_completions(options):
    ours = grpo(options=options)
    ours.train()
    ours.save_model("ours")
    rollouts = cohort.Run("out").rollouts

    def replay(prompts, trainer):
        rows = [row for row in rollouts if row["step"] == trainer.state.global_step + 1]
        return {
            "logprobs": None,
            **{name: [row[name] for row in rows] for name in ("prompt_ids", "completion_ids")},
        }

    theirs = grpo(trl, {**options, "output_dir": "theirs"}, rollout_func=replay)
    theirs.train()
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-3)
    before = load_model().state_dict()
    wanted = theirs.model.state_dict()
    for name, weight in saved("ours").items():
        assert (weight - wanted[name]).norm() < 0.01 * (wanted[name] - before[name]).norm(), name


def lora(**options):
    return peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)


def other_end_token():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.eos_token = "<|end_of_text|>"
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    return {"model": MODEL, "processing_class": tokenizer}


def edited():
    model = load_model()
    model.model.norm.weight.data *= 2
    return model


def own_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    return {"model": MODEL, "processing_class": tokenizer}


SUPERVISED = {
    "a name": lambda: {"model": MODEL},
    "an edited model": lambda: {"model": edited()},
    "a template": own_template,
    "another end token": other_end_token,
    "a formatting function": lambda: {
        "model": MODEL,
        "formatting_func": lambda row: row["note"],
        "data": NOTES,
    },
    "peft_config": lambda: {"model": load_model(), "peft_config": lora(target_modules="all-linear")},
    "a pattern": lambda: {"model": MODEL, "peft_config": lora(target_modules=r".*\.(k|up)_proj")},
    "a PEFT model": lambda: {"model": peft.get_peft_model(load_model(), lora(use_rslora=True), "mine")},
    "recurrent layers and a vision tower": lambda: {
        "model": str(driver.TINY_MODELS / "qwen3_5"),
        "processing_class": transformers.AutoTokenizer.from_pretrained(driver.TINY_MODELS / "qwen3"),
    },
    "experts under PEFT": lambda: {
        "model": load_model(driver.TINY_MODELS / "qwen3_moe"),
        "peft_config": lora(target_modules="all-linear"),
    },
}


@pytest.mark.parametrize("case", SUPERVISED)
def test_supervised_training_gives_trls_losses_and_weights(case):
    trainers = {}
    for side, api in BOTH.items():
        torch.manual_seed(0)
        # A batch is all the data, so its order does not matter.
        options = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "router_aux_loss_coef": 0.0,
        }
        args = api.SFTConfig(side, **PLAIN, **options, num_train_epochs=4, eval_strategy="epoch")
        arguments = SUPERVISED[case]()
        data = Dataset.from_list(arguments.pop("data", CHATS))
        trainers[side] = api.SFTTrainer(args=args, train_dataset=data, eval_dataset=data, **arguments)
        trainers[side].output = trainers[side].train()
        trainers[side].save_model(f"{side}-saved")
    theirs, ours = trainers.values()
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch", "step"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3), name
    assert ours.output[:2] == pytest.approx(theirs.output[:2], rel=1e-3)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-3)
    inside = "mine" if case == "a PEFT model" else ""
    torch.testing.assert_close(
        saved(f"ours-saved/{inside}"), saved(f"theirs-saved/{inside}"), atol=2e-4, rtol=0
    )
    ids = torch.arange(20)[None]
    torch.testing.assert_close(ours.model(ids).logits, theirs.model(ids).logits, atol=2e-3, rtol=0)


class Diary(transformers.TrainerCallback):
    def __init__(self):
        self.entries = []

    def __getattribute__(self, hook):
        if hook not in ("on_init_end", "on_log", "on_evaluate", "on_save") and not hook.endswith(
            ("train_begin", "train_end", "epoch_begin", "epoch_end", "_step_begin", "_step_end")
        ):
            return super().__getattribute__(hook)
        return lambda args, state, control, **_: self.entries.append((hook, state.global_step, state.epoch))


def shape(value):
    """Its types and its keys, without what was sampled."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(value[0])] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("is_text", [False, True])
def test_rewards_callbacks_and_logs_see_what_they_see_under_trl(is_text):
    data = TASKS.map(lambda row: {"prompt": row["prompt"][0]["content"]}) if is_text else TASKS
    seen = {}
    for side, api in BOTH.items():
        calls = []

        def first(completions, trainer_state, log_metric, log_extra, calls=calls, **columns):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only the main thread may.
            log_metric("mine", 3)
            calls.append(
                ("first", len(completions), trainer_state.global_step, shape({**columns, "c": completions}))
            )
            return [1.0, float("nan"), None, 2.0] * (len(completions) // 4)

        def second(completions, calls=calls, **_):
            calls.append("second")
            return torch.arange(len(completions)) % 4

        async def third(completions, **_):
            return [1] * len(completions)

        options = {"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2, "save_steps": 3}
        options |= {
            "reward_weights": [1, 2, -1],
            "per_device_eval_batch_size": 16,
            "output_dir": side,
            "beta": 0.1,
        }
        diary = Diary()
        rewards = [first, second, third]
        trainer = grpo(
            api, options, reward_funcs=rewards, train_dataset=data, eval_dataset=data, callbacks=[diary]
        )
        trainer.train()
        seen[side] = {"calls": calls, "diary": diary.entries, "history": trainer.state.log_history}
    theirs, ours = seen.values()
    assert ours["calls"] == theirs["calls"]
    assert sorted(ours["diary"]) == sorted(theirs["diary"])
    for our_line, their_line in zip(ours["history"], theirs["history"], strict=True):
        assert our_line.keys() <= their_line.keys()
        same = [name for name in their_line if "reward" in name or name in ("mine", "learning_rate", "epoch")]
        same = [name for name in same if name != "eval_frac_reward_zero_std"]
        assert {name: our_line[name] for name in same} == pytest.approx(
            {name: their_line[name] for name in same}
        )


def test_a_reward_model_scores_as_under_trl():
    torch.manual_seed(0)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)
    judge.save_pretrained("judge")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained("judge")
    greedy = {"top_k": 1, "per_device_eval_batch_size": 16}
    theirs, ours = (grpo(api, greedy, reward_funcs="judge").evaluate(TASKS) for api in BOTH.values())
    for name in ("eval_rewards/judge/mean", "eval_rewards/judge/std"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


def test_an_adapter_for_a_named_model_is_saved_for_peft_and_trains_on():
    trainer = grpo(
        peft_config=lora(target_modules=["q_proj", "down_proj"], lora_dropout=0.05, use_rslora=True)
    )
    trainer.train()
    trainer.save_model()
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["lora_alpha"] / config["r"]) == (MODEL, 8 / 2)
    first = saved("out")
    ids = torch.arange(20)[None]
    reloaded = peft.PeftModel.from_pretrained(load_model(), "out")
    assert not torch.equal(reloaded(ids).logits, load_model()(ids).logits)

    trainer.args.learning_rate = 1e-5
    trainer.train()
    torch.testing.assert_close(saved("out-earlier-1/adapter"), first, atol=0, rtol=0)
    torch.testing.assert_close(saved("out/adapter"), first, atol=1e-4, rtol=0)
    torch.testing.assert_close(trainer.model(ids).logits, reloaded(ids).logits, atol=1e-2, rtol=0)


def test_a_reward_that_raises_saves_the_run_which_resumes_to_the_same_end():
    options = {"num_iterations": 2, "max_steps": 8, "save_steps": 2}
    unbroken = grpo(options={**options, "output_dir": "unbroken"})
    unbroken.train()
    assert logged(unbroken, "step") == [2, 4, 6, 8, 8]

    def fails_later(trainer_state, **keywords):
        return [1 / (trainer_state.global_step - 4) * 0 + reward for reward in by_length(**keywords)]

    fails_later.__name__ = "by_length"
    model = load_model()
    with pytest.raises(ZeroDivisionError):
        grpo(options=options, model=model, reward_funcs=fails_later).train()
    assert not torch.equal(model.model.norm.weight, load_model().model.norm.weight)
    assert get_last_checkpoint("out") == "out/checkpoint-4"

    resumed = grpo(options=options, model=model)
    resumed.train(resume_from_checkpoint=get_last_checkpoint("out"))
    assert logged(resumed, "reward") == logged(unbroken, "reward")
    assert torch.equal(model.model.norm.weight, unbroken.model.model.norm.weight)

    branch = grpo(options=options)
    assert branch.train(resume_from_checkpoint="out/checkpoint-2").global_step == 8
    assert logged(branch, "reward") == logged(unbroken, "reward")
    assert torch.equal(branch.model.model.norm.weight, unbroken.model.model.norm.weight)


def test_early_stopping_ends_the_run_with_its_best_model():
    def falls_after_two_steps(completions, trainer_state, **_):
        return [position % 2 - abs(trainer_state.global_step - 2) for position in range(len(completions))]

    options = {"max_steps": 20, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "held_reward", "save_steps": 1}
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=2)
    trainer = grpo(
        options=options,
        reward_funcs=falls_after_two_steps,
        eval_dataset={"held": TASKS},
        callbacks=[stopping],
    )
    assert trainer.train().global_step == 4
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, 0.5)
    norm = "model.norm.weight"
    at_best = load_file("out/checkpoint-2/weights.safetensors")[norm]
    assert torch.equal(trainer.model.state_dict()[norm], at_best)


def test_stages_can_share_a_folder_with_each_other_and_with_a_run_of_trls():
    Path("out/checkpoint-4").mkdir(parents=True)
    Path("out/checkpoint-4/trainer_state.json").write_text("{}")
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    args = cohort.trl.SFTConfig("out", **PLAIN, max_steps=4, chat_template_path="t.jinja")
    supervised = cohort.trl.SFTTrainer(load_model(), args, train_dataset=CHATS)
    supervised.train()
    supervised.save_model()
    assert Path("out-earlier-1/checkpoint-4/trainer_state.json").read_text() == "{}"
    assert Path("out/checkpoint-4").is_symlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.apply_chat_template(TASKS[0]["prompt"], tokenize=False) == f"0 + 0?{tokenizer.eos_token}"

    async def leaves_later(completions, trainer_state, **_):
        return by_length(completions) if trainer_state.global_step < 2 else sys.exit(3)

    with pytest.raises(SystemExit):
        grpo(model="out", reward_funcs=leaves_later).train()
    grpo(model="out", reward_funcs=leaves_later, options={"max_steps": 2}).train()
    assert cohort.Run("out").rollouts == cohort.Run("out-earlier-3").rollouts


class WatchesGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        pass


class UsesModel(transformers.TrainerCallback):
    def on_step_end(self, *_, model, **__):
        model.generate()


class OwnLoss(cohort.trl.GRPOTrainer):
    def compute_loss(self):
        pass


def partly_frozen():
    model = load_model()
    model.model.embed_tokens.requires_grad_(False)
    return model


def uses_loaded_model():
    model = load_model()
    grpo(model=model, reward_funcs=lambda **_: model(torch.arange(3)[None])).train()


def assigns_rewards():
    trainer = grpo()
    trainer.reward_funcs = [print]
    trainer.train()


REFUSED = {
    "cannot be used from here": uses_loaded_model,
    "trainer.reward_funcs": assigns_rewards,
    "sync_ref_model": lambda: grpo(options={"sync_ref_model": True}),
    "num_generations=3": lambda: grpo(options={"num_generations": 3}),
    "metric_for_best_model": lambda: grpo(options={"load_best_model_at_end": True}),
    "rollout_func": lambda: grpo(rollout_func=print),
    "use_dora": lambda: grpo(peft_config=lora(use_dora=True)),
    "lm_head": lambda: grpo(peft_config=lora(target_modules=["lm_head"])),
    "embed_tokens.weight is frozen": lambda: grpo(model=partly_frozen()),
    "on_pre_optimizer_step": lambda: grpo(callbacks=[WatchesGradients]),
    "overrides compute_loss": lambda: OwnLoss(MODEL, by_length),
    "the model is in Cohort's process": lambda: grpo(callbacks=[UsesModel]).train(),
    "column `prompt`": lambda: grpo(train_dataset=TASKS.rename_column("prompt", "question")).train(),
    "no checkpoint": lambda: grpo().train(resume_from_checkpoint=True),
    "returned 1 rewards": lambda: grpo(reward_funcs=lambda **_: [1]).train(),
    "data_collator": lambda: cohort.trl.SFTTrainer(MODEL, data_collator=print),
    "input_ids": lambda: cohort.trl.SFTTrainer(MODEL, train_dataset=[{"input_ids": [1]}]).train(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(name):
    with pytest.raises(cohort.Error, match=name):
        REFUSED[name]()


def showing(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]


@pytest.mark.parametrize(
    "targets", [["q_proj"], ".*q_proj"], ids=["named_targets", "targets_that_peft_finds"]
)
@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "What is it?", "images": [object()]}, "row 1 of {} has the column `images`"),
        ({"prompt": showing({"type": "image", "image": object()})}, "`prompt` in row 1 of {} holds an image"),
        ({"prompt": showing({"type": "input_audio"})}, "`prompt` in row 1 of {} holds audio"),
    ],
    ids=["column", "image", "audio"],
)
def test_media_is_refused_before_the_model_is_looked_for(row, named, targets, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    rows = [{"prompt": "Why?"}, row]
    absent = {"model": "not/cached", "peft_config": lora(target_modules=targets)}
    with pytest.raises(cohort.Error, match=named.format("train")):
        grpo(train_dataset=rows, **absent).train()
    with pytest.raises(cohort.Error, match=named.format("hard")):
        grpo(eval_dataset={"hard": rows}, **absent).evaluate()
    with pytest.raises(cohort.Error, match=named.format("train")):
        cohort.trl.SFTTrainer(train_dataset=rows, **absent).train()


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma3", "qwen3_5"])
def test_a_loaded_model_takes_weights_that_are_stored_under_other_names(family):
    text = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    tower = {"hidden_size": 16, "intermediate_size": 16}
    options = {
        "qwen3_moe": {**text, "num_experts": 8, "moe_intermediate_size": 8},
        "granitemoe": text,
        "gemma3": {"text_config": text, "vision_config": {**tower, "num_attention_heads": 2}},
        "qwen3_5": {"text_config": text, "vision_config": {**tower, "depth": 1, "num_heads": 2}},
    }[family]
    has_tower = "vision_config" in options
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    kind.from_config(transformers.AutoConfig.for_model(family, **options)).save_pretrained("base")
    held, trained = (_loaded.load("base", {}) for _ in range(2))
    for weight in trained.parameters():
        weight.data.normal_()
    trained.save_pretrained("trained")
    # Only Qwen3.5 is stored under the names that it has in memory.
    assert (saved("trained").keys() <= held.state_dict().keys()) == (family == "qwen3_5")
    _loaded.read_weights(held, Path("trained"))
    torch.testing.assert_close(held.state_dict(), trained.state_dict(), rtol=0, atol=0)
