"""PyTorch repeats a run from the tokens and rewards in its rollouts.jsonl, and must find the same gradients.

AdamW normally keeps little more than a gradient's signs. Here the gradient is clipped until its elements are
far below AdamW's epsilon, where a step is proportional to it. The change in the weights then gives the
gradients' direction, and `grad_norm` their size.
"""

import copy
import json
from dataclasses import dataclass, replace

import peer
import pytest
import torch
from driver import TINY_MODELS, train
from transformers import AutoTokenizer

MODEL = TINY_MODELS / "qwen2"
# Of another family, with a narrower output layer.
TEACHER = TINY_MODELS / "qwen3"
STEPS, TEMPERATURE, LEARNING_RATE, MAX_GRAD_NORM = 4, 0.8, 1.0, 4e-9
TOLERANCE = 1e-3

# Products get one reward whatever the reply, so that some rows have no advantage.
REWARD = """
def reward(completions, question, **_):
    return [0.35 if "*" in q else len(c[-1]["content"]) % 7 for c, q in zip(completions, question)]
"""


@dataclass(frozen=True)
class Method:
    """The formulas are written again below, from their definitions."""

    preset: str = "grpo"
    kl_coef: float = 0
    entropy_coef: float = 0
    teacher_coef: float = 0
    correction: str = "none"
    interval: int = 1
    offset: int = 0
    max_staleness: int = 0
    passes: int = 1
    minibatch_rows: int = 1000

    def settings(self):
        sections = {
            "algorithm": ["preset", "kl_coef", "entropy_coef", "teacher_coef", "correction"],
            "sync": ["interval", "offset", "max_staleness"],
            "optimizer": ["passes", "minibatch_rows"],
        }
        own = [f"{section}.{key}={getattr(self, key)}" for section, keys in sections.items() for key in keys]
        # Replies must differ in length for some to outlast their step.
        own += ["rollout.stop=[q,x,z]"] * (self.max_staleness > 0)
        return own + [f"teacher={TEACHER}"] * (self.teacher_coef != 0)

    def sampling_version(self, steps_done):
        return max(0, steps_done - self.offset) // self.interval * self.interval

    def advantage(self, row, rows):
        if self.preset == "distill":
            return 0
        rewards = torch.tensor([other["reward"] for other in rows if other["task"] == row["task"]]).double()
        centred = row["reward"] - rewards.mean() if len(rewards.unique()) > 1 else 0
        return float(centred / (rewards.std() + 1e-4) if self.preset == "grpo" else centred)

    def token_losses(self, advantage, logp, entropy, sampler, start, reference, teacher):
        old = sampler if self.correction == "none" else start
        ratio = (logp - old).exp()
        advantage = advantage + self.teacher_coef * (teacher - old)
        if self.preset in ("grpo", "distill"):
            losses = -torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        else:
            losses = -advantage * logp * torch.where(advantage >= 0, ratio <= 1.2, ratio >= 0.8)
        k3 = (reference - logp).exp() - (reference - logp) - 1
        return losses * (old - sampler).exp().clamp(max=3) + self.kl_coef * k3 - self.entropy_coef * entropy

    def loss(self, rows):
        return (
            torch.stack([row.mean() for row in rows]).mean()
            if self.preset == "grpo"
            else torch.cat(rows).mean()
        )


def drawn_logprobs(row, versions):
    """Each token's under the weights that drew it: of those from the row's `version` on, the best fit."""
    candidates = torch.stack([peer.score(model, row, TEMPERATURE)[0] for model in versions[row["version"] :]])
    nearest = (candidates - torch.tensor(row["logprobs"])).abs().argmin(dim=0, keepdim=True)
    return candidates.gather(0, nearest)[0]


def replay(run, method):
    """Returns the model after each number of steps, from 0, and each step's mean gradient norm."""
    model = peer.load(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    teacher = peer.load(TEACHER).requires_grad_(False)
    versions, norms = [], []
    for done in range(STEPS):
        versions.append(copy.deepcopy(model).requires_grad_(False))
        frozen = [versions[method.sampling_version(done)], versions[done], versions[0], teacher]
        rows = run.rollouts(done + 1)

        def token_losses(row, rows=rows, frozen=frozen):
            constants = [peer.score(version, row, TEMPERATURE)[0] for version in frozen]
            if method.max_staleness:
                constants[0] = drawn_logprobs(row, versions)
            return method.token_losses(
                method.advantage(row, rows), *peer.score(model, row, TEMPERATURE), *constants
            )

        step_norms = []
        for first in method.passes * list(range(0, len(rows), method.minibatch_rows)):
            optimizer.zero_grad()
            method.loss([token_losses(row) for row in rows[first : first + method.minibatch_rows]]).backward()
            step_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM).item())
            optimizer.step()
        norms.append(sum(step_norms) / len(step_norms))
    return [*versions, model], norms


def worst_error(trained, versions):
    """The largest relative error in any one parameter's change."""
    triples = zip(trained.parameters(), versions[-1].parameters(), versions[0].parameters(), strict=True)
    return (
        torch.stack([(ours - end).norm() / (end - start).norm() for ours, end, start in triples]).max().item()
    )


# Each case names a mistake too. Replaying with it must fail, or the case would prove nothing.
CASES = {
    "on-policy": (Method(), {"preset": "rec_one_side_nois"}),
    "KL": (Method(kl_coef=1), {"kl_coef": 0}),
    "entropy bonus": (Method(entropy_coef=0.3), {"entropy_coef": 0}),
    "stale": (Method(interval=4), {"interval": 1}),
    "stale, with a gate": (Method("rec_one_side_nois", offset=2), {"offset": 0}),
    "stale, corrected": (Method(interval=2, offset=1, correction="token_truncate"), {"correction": "none"}),
    "outlasting": (Method(max_staleness=2), {"max_staleness": 0}),
    "outlasting, corrected": (Method(max_staleness=2, correction="token_truncate"), {"max_staleness": 0}),
    "distillation": (Method("distill", teacher_coef=1), {"teacher_coef": -1}),
    "rewards and a teacher": (Method(teacher_coef=0.3, interval=2), {"teacher_coef": 0}),
    "all at once": (
        Method(kl_coef=1, entropy_coef=0.1, interval=2, passes=2, minibatch_rows=8),
        {"kl_coef": 0},
    ),
}


@pytest.mark.parametrize(("method", "mistake"), CASES.values(), ids=CASES)
def test_replay_finds_the_same_gradients(method, mistake, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    run = train(
        tmp_path,
        *[f"model={MODEL}", "precision=f32", "data.train=builtin:arithmetic", "data.shuffle=false"],
        *[
            "rollout.prompts=4",
            "rollout.group_size=3",
            "rollout.max_tokens=24",
            f"rollout.temperature={TEMPERATURE}",
        ],
        *[f"steps={STEPS}", f"optimizer.lr={LEARNING_RATE}", f"optimizer.max_grad_norm={MAX_GRAD_NORM}"],
        f"reward={tmp_path / 'reward.py'}:reward",
        *method.settings(),
    )
    versions, norms = replay(run, method)
    trained = peer.load(run.model)
    error = worst_error(trained, versions)
    mistaken = worst_error(trained, replay(run, replace(method, **mistake))[0])
    print(f"relative error {error:.1e}; with {mistake} it would be {mistaken:.1e}")

    for done in range(STEPS):
        sampler = versions[method.sampling_version(done)]
        for row in run.rollouts(done + 1):
            drawn = drawn_logprobs(row, versions[: done + 1]) if method.max_staleness else None
            drawn = peer.score(sampler, row, TEMPERATURE)[0] if drawn is None else drawn
            assert row["logprobs"] == pytest.approx(drawn.tolist(), abs=1e-3)
    has_no_advantage = {line["advantage"] == 0 for line in run.lines("rollouts.jsonl")}
    assert has_no_advantage == ({True} if method.preset == "distill" else {True, False})
    assert [step["grad_norm"] for step in run.steps()] == pytest.approx(norms, rel=TOLERANCE)
    assert error <= TOLERANCE
    assert mistaken > 10 * TOLERANCE


def test_distillation_logs_the_reverse_kl_of_its_samples(tmp_path):
    data = ["data.train=builtin:arithmetic", "data.test=builtin:arithmetic", "eval.limit=8"]
    sampling = ["rollout.prompts=4", "rollout.group_size=2", "rollout.max_tokens=12", "steps=1"]
    models = [f"model={MODEL}", f"teacher={TEACHER}", "precision=f32"]
    run = train(tmp_path, "algorithm=distill", *models, *data, *sampling)
    with torch.no_grad():
        student, teacher = (
            torch.cat([peer.score(model, row)[0] for row in run.rollouts(1)])
            for model in map(peer.load, (MODEL, TEACHER))
        )
    [step] = run.steps()
    assert [step["loss"], step["teacher_kl"]] == pytest.approx(
        [(student - teacher).mean().item()] * 2, rel=TOLERANCE
    )


def conversation(number):
    """Of one to three turns, so that a mean over rows would differ from the mean over tokens."""
    turns = [
        (f"What is {number} + {turn}?", f"It is {number + turn}." * (1 + turn))
        for turn in range(1 + number % 3)
    ]
    return [
        {"role": role, "content": content}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def supervised_loss(model, conversations, loss_on):
    """transformers' own loss over whole conversations, with labels that are found by their special tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    header = tokenizer("<|turn|>assistant\n", add_special_tokens=False)["input_ids"]
    end = tokenizer.convert_tokens_to_ids("<|end_of_turn|>")
    rows = []
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = list(ids) if loss_on == "all" else [-100] * len(ids)
        for start in (at for at in range(len(ids)) if ids[:at][-len(header) :] == header):
            stop = ids.index(end, start) + 1
            labels[start:stop] = ids[start:stop]
        rows.append({"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])})
    tokens = sum((row["labels"][0, 1:] != -100).sum() for row in rows)
    return sum(model(**row, num_items_in_batch=tokens).loss for row in rows)


@pytest.mark.parametrize("loss_on", ["replies", "all"])
def test_supervised_steps_have_the_loss_and_gradients_of_transformers(loss_on, tmp_path):
    batches = [[conversation(4 * step + row) for row in range(4)] for step in range(STEPS)]
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"messages": row}) + "\n" for batch in batches for row in batch))
    run = train(
        tmp_path,
        *[f"model={MODEL}", "precision=f32", "algorithm=sft", f"sft.loss_on={loss_on}", "rollout.prompts=4"],
        *[f"data.train={data}", f"data.test={data}", "data.shuffle=false", "rollout.temperature=0.5"],
        *[f"optimizer.lr={LEARNING_RATE}", f"optimizer.max_grad_norm={MAX_GRAD_NORM}"],
    )

    model = peer.load(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    losses = []
    norms = []
    for batch in batches:
        optimizer.zero_grad()
        loss = supervised_loss(model, batch, loss_on)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM).item())
        optimizer.step()
    error = worst_error(peer.load(run.model), [peer.load(MODEL), model])
    print(f"relative error {error:.1e}")

    assert [step["loss"] for step in run.steps()] == pytest.approx(losses, rel=TOLERANCE / 10)
    assert [step["grad_norm"] for step in run.steps()] == pytest.approx(norms, rel=TOLERANCE)
    assert error <= TOLERANCE
    on_all = supervised_loss(model, [row for batch in batches for row in batch], loss_on).item()
    assert run.lines("metrics.jsonl")[-1]["eval_loss"] == pytest.approx(on_all, rel=TOLERANCE / 10)
