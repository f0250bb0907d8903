"""Cohort and transformers compute the same numbers from the same files."""

import json
from itertools import pairwise

import peer
import pytest
import torch
from driver import DENSE_REWARD, FAMILIES, TINY_MODELS, answers, train
from transformers import AutoTokenizer, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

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
@pytest.mark.parametrize(
    "name", ["allenai/OLMo-2-0425-1B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_larger_models_log_probs_match(name):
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


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 1.0, 0.15), (12, 0.9, 0.1), (30, 0.4, 0.01)])
def test_draws_come_from_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    """Their log-probabilities stay those over the whole vocabulary."""
    folder = TINY_MODELS / "llama"
    temperature = 0.8
    prompt = [7, 100, 33, 250]
    narrowing = [f"top_k={top_k}", f"top_p={top_p}", f"min_p={min_p}", f"temperature={temperature}"]
    settings = [f"model={folder}", "precision=f32", "rollout.max_tokens=1", *narrowing]
    replies = answers([{"prompt_ids": prompt}] * 1000, "generate", *settings)
    with torch.no_grad():
        logits = peer.load(folder)(torch.tensor([prompt])).logits[:, -1] / temperature
    kept = logits
    for warper in [
        TopKLogitsWarper(top_k or logits.numel()),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ]:
        kept = warper(None, kept)
    allowed = kept[0].isfinite().nonzero().flatten().tolist()
    print(f"{len(allowed)} tokens are kept")
    assert len(allowed) > 1
    drawn = {reply["ids"][0]: reply["logprobs"][0] for reply in replies}
    assert drawn == pytest.approx(
        {token: logits[0].log_softmax(0)[token].item() for token in allowed}, abs=1e-4
    )


def test_stop_strings_end_a_reply_where_transformers_does():
    folder = TINY_MODELS / "llama"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = peer.load(folder)
    greedy = ["precision=f32", "rollout.temperature=0"]
    [whole] = generate(folder, *greedy, questions=QUESTIONS[:1])
    pieces = [tokenizer.decode([token]) for token in whole["completion_ids"]]
    # Each begins in one token and ends in the next.
    stops = [first[-1] + second[0] for first, second in pairwise(pieces) if (first + second).isascii()]
    assert stops
    prompt = torch.tensor([whole["prompt_ids"]])
    for stop in stops[:3]:
        [row] = generate(folder, *greedy, f"rollout.stop={json.dumps([stop])}", questions=QUESTIONS[:1])
        reply = model.generate(
            prompt, max_new_tokens=24, do_sample=False, stop_strings=stop, tokenizer=tokenizer
        )
        assert row["completion_ids"] == reply[0, prompt.shape[1] :].tolist()
        assert len(row["completion_ids"]) < len(pieces)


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
    assert [step["logprob_gap"] for step in run.steps()] == [0, 0]
    # The long question does not fit these models' context.
    rows = generate(run.model, "precision=f32", questions=QUESTIONS[:-1])
    assert peer.largest_gap(peer.load(run.model), rows) <= 1e-4
    assert peer.largest_gap(peer.load(TINY_MODELS / family), rows) > 0.1


def test_transformers_takes_the_long_factors_of_a_model_that_was_trained_with_them(tmp_path):
    settings = ["data.test=null", "steps=1", "precision=f32", "long_rope=true", "optimizer.lr=0"]
    run = train(tmp_path, "quickstart", f"model={TINY_MODELS / 'phi3'}", f"reward={DENSE_REWARD}", *settings)
    rows = run.rollouts(1)[:8]
    assert peer.largest_gap(peer.load(run.model), rows) <= 1e-4
    assert peer.largest_gap(peer.load(TINY_MODELS / "phi3"), rows) > 0.1
