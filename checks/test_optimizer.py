"""A run with TRL's options for Adam and the schedule takes the steps of PyTorch and transformers."""

import json

import peer
import pytest
import torch
from driver import TINY_MODELS, train
from transformers import AutoTokenizer, get_scheduler

MODEL = TINY_MODELS / "qwen2"
STEPS = 8
PEAK = 1e-3
TEXTS = [f"What is {step} + {3 * step}? It is {4 * step}." for step in range(STEPS)]
ADAM = {"betas": (0.6, 0.8), "eps": 1e-4}
TOLERANCE = 1e-3


def run_with(folder, **options):
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    usual = {
        "per_device_train_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": PEAK,
        "bf16": False,
    }
    (folder / "trl.yaml").write_text(json.dumps(usual | options))
    return train(
        folder, f"--config={folder / 'trl.yaml'}", "dialect=trl_sft", f"model={MODEL}", f"data.train={data}"
    )


def rates(name, warmup, kwargs):
    """transformers' rate for each step, and for one more."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler = get_scheduler(name, optimizer, warmup, STEPS, kwargs)
    return [PEAK * scheduler.lr_lambdas[0](step) for step in range(STEPS + 1)]


def weights_after(learning_rates, **adam):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = peer.load(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, **adam)
    for text, rate in zip(TEXTS, learning_rates, strict=True):
        ids = tokenizer(text + tokenizer.eos_token, return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return flat(model)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_adams_constants_and_the_floor_give_pytorchs_weights(tmp_path):
    floor = {"min_lr_rate": 0.3}
    run = run_with(
        tmp_path,
        adam_beta1=ADAM["betas"][0],
        adam_beta2=ADAM["betas"][1],
        adam_epsilon=ADAM["eps"],
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs=floor,
    )
    start = flat(peer.load(MODEL))
    ours = flat(peer.load(run.model))

    def error(kwargs=floor, **changes):
        theirs = weights_after(rates("cosine_with_min_lr", 0, kwargs)[:STEPS], **(ADAM | changes))
        return ((ours - theirs).norm() / (theirs - start).norm()).item()

    exact = error()
    # Each option in turn is left at its default.
    mistaken = [
        error(betas=(0.9, 0.8)),
        error(betas=(0.6, 0.999)),
        error(eps=1e-8),
        error({"min_lr_rate": 0}),
    ]
    print(f"relative error {exact:.1e}; without one of the options, at least {min(mistaken):.1e}")
    assert exact <= TOLERANCE
    assert min(mistaken) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("cosine_with_min_lr", {"min_lr": 2e-4}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1, "num_cycles": 0.5}),
        ("cosine_with_restarts", {}),
        ("polynomial", {}),
        ("polynomial", {"lr_end": 5e-4, "power": 1.0}),
    ],
)
def test_the_schedule_is_that_of_transformers_with_the_warm_up_one_step_ahead(tmp_path, name, kwargs):
    warmup = 2
    run = run_with(tmp_path, lr_scheduler_type=name, lr_scheduler_kwargs=kwargs, warmup_steps=warmup)
    theirs = rates(name, warmup, kwargs)
    expected = theirs[1 : warmup + 1] + theirs[warmup:STEPS]
    assert [step["lr"] for step in run.steps()] == pytest.approx(expected, rel=1e-9)
