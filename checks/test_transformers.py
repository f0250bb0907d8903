"""Cohort and transformers compute the same numbers from the same files."""

import peer
import pytest
import torch
from driver import DENSE_REWARD, FAMILIES, TINY_MODELS, answers, train
from transformers import AutoTokenizer

STORY = "A ferry carries 17 cars on each crossing and makes 23 crossings a day. "
QUESTIONS = [
    "What is 65 * 3?",
    "Name three rivers. Répondez en français, s'il vous plaît.",
    30 * STORY + "So?",
]


def chat(question):
    return [{"role": "user", "content": question}]


def prompt_ids(model, question):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]


def generate(model, *settings, questions=QUESTIONS):
    """Cohort gets messages and the rows get their ids from transformers, so templates are compared too."""
    lines = [{"prompt": chat(question)} for question in questions]
    replies = answers(lines, "generate", f"model={model}", "rollout.max_tokens=24", *settings)
    return [
        {
            "prompt_ids": prompt_ids(model, question),
            "completion_ids": reply["ids"],
            "logprobs": reply["logprobs"],
        }
        for question, reply in zip(questions, replies, strict=True)
    ]


def score(model, rows, *settings):
    scores = answers(rows, "score", f"model={model}", *settings)
    return [row | {"logprobs": line["logprobs"]} for row, line in zip(rows, scores, strict=True)]


def test_smollm2_log_probs_match(smollm2):
    rows = generate(smollm2, "precision=f32")
    long = rows[-1]["prompt_ids"]
    rows.append({"prompt_ids": long[:1], "completion_ids": long[1:]})
    scored, model = score(smollm2, rows, "precision=f32"), peer.load(smollm2)
    gaps = {"generate": peer.largest_gap(model, rows[:-1]), "score": peer.largest_gap(model, scored)}
    print(f"largest gaps over {sum(len(row['completion_ids']) for row in rows)} tokens: {gaps}")
    assert all(gap <= 1e-3 for gap in gaps.values())


@pytest.mark.long
def test_olmo2_log_probs_match():
    name = "allenai/OLMo-2-0425-1B-Instruct"
    rows = generate(name, "precision=f32")
    gap = peer.largest_gap(peer.load(name), rows)
    print(f"largest gap over {sum(len(row['completion_ids']) for row in rows)} tokens: {gap}")
    assert gap <= 1e-3


def test_smollm2_greedy_replies_match(smollm2):
    model = peer.load(smollm2)
    for row in generate(smollm2, "precision=f32", "rollout.temperature=0"):
        prompt = torch.tensor([row["prompt_ids"]])
        reply = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, do_sample=False
        )
        assert row["completion_ids"] == reply[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("precision", ["bf16", "f32"])
def test_smollm2_generate_and_score_print_the_same_numbers(smollm2, precision):
    settings = [f"precision={precision}", "rollout.temperature=0.8"]
    rows = generate(smollm2, *settings, "rollout.top_p=0.9")
    assert score(smollm2, rows, *settings) == rows


@pytest.mark.parametrize("precision", ["bf16", "f32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_runs_a_saved_model_as_cohort_does(family, precision, tmp_path):
    settings = ["data.test=null", "steps=2", "optimizer.lr=1e-2", f"precision={precision}"]
    run = train(tmp_path, "quickstart", f"model={TINY_MODELS / family}", f"reward={DENSE_REWARD}", *settings)
    # The long question does not fit these models' context.
    rows = generate(run.model, "precision=f32", questions=QUESTIONS[:-1])
    assert peer.largest_gap(peer.load(run.model), rows) <= 1e-4
    assert peer.largest_gap(peer.load(TINY_MODELS / family), rows) > 0.1
