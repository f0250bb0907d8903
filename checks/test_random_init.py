"""`init=random` draws each family's weights as transformers does."""

import json
import math
import shutil

import pytest
import torch
from driver import DENSE_REWARD, FAMILIES, TINY_MODELS, answers, train
from transformers import AutoConfig, AutoModelForCausalLM

# In standard errors. A few thousand comparisons are made, with fixed seeds.
LIMIT = 5


def shape_of(family, folder, changes):
    """The tiny model without its weights, and with these `changes` to its config. `...` takes a key away."""
    shutil.copytree(TINY_MODELS / family, folder, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text())
    # No vision tower is drawn.
    config = config.get("text_config", config) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    return folder


def drawn_by_cohort(shape, scratch):
    """What a run saves when its one step changes nothing."""
    (scratch / "train.jsonl").write_text('{"question": "1+1?", "answer": 2}\n')
    run = train(
        scratch,
        f"model={shape}",
        "init=random",
        f"data.train={scratch / 'train.jsonl'}",
        f"reward={DENSE_REWARD}",
        "data.chat=false",
        "precision=f32",
        "optimizer.lr=0",
        "steps=1",
        "rollout.max_tokens=4",
    )
    model, loading = AutoModelForCausalLM.from_pretrained(run.model, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def assert_alike(name, ours, theirs):
    if name.endswith("A_log"):
        assert 0.01 <= ours.exp().min() < ours.exp().max() <= 16, name
        return
    if theirs.ndim == 1:
        assert torch.equal(ours, theirs), name
        return
    is_drawn = theirs.any(dim=-1)
    assert torch.equal(ours.any(dim=-1), is_drawn), name
    ours = ours[is_drawn].flatten().double()
    theirs = theirs[is_drawn].flatten().double()
    error = theirs.std() / math.sqrt(len(ours))
    assert abs(ours.mean() - theirs.mean()) < LIMIT * math.sqrt(2) * error, name
    assert abs(ours.std() - theirs.std()) < LIMIT * error, name


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mistral_window"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pad_token_id": 7, "initializer_range": 0.1, "tie_word_embeddings": True},
        {"pad_token_id": -1, "tie_word_embeddings": False},
        {"pad_token_id": ..., "initializer_range": ..., "tie_word_embeddings": ...},
    ],
    ids=["as-it-is", "tied", "untied", "defaults"],
)
def test_each_tensor_is_drawn_as_in_transformers(family, changes, tmp_path):
    if family in ("smollm3", "phi3") and changes.get("pad_token_id") is ...:
        # Room for its default padding token.
        changes = changes | {"vocab_size": 128_005}
    shape = shape_of(family, tmp_path / "shape", changes)
    ours = drawn_by_cohort(shape, tmp_path)
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape), dtype=torch.float32)
    # A tied output layer is listed only once.
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    for name, tensor in theirs.state_dict().items():
        assert_alike(name, ours.state_dict()[name], tensor)


def test_the_draws_are_normal_and_independent_and_are_what_cohort_computes_with(tmp_path):
    shape = shape_of("llama", tmp_path / "shape", {"vocab_size": 4096})
    model = drawn_by_cohort(shape, tmp_path)
    draws = torch.cat([matrix.detach().flatten() for matrix in model.parameters() if matrix.ndim == 2])
    draws = draws.double() / model.config.initializer_range
    root = math.sqrt(len(draws))
    # Kolmogorov's test, at a level of 0.001.
    quantiles = torch.special.ndtr(draws.sort().values)
    assert (quantiles - torch.linspace(0, 1, len(draws))).abs().max() < 1.95 / root
    for lag in [1, 2, model.config.hidden_size]:
        for values in [draws, draws.abs()]:
            assert abs(torch.corrcoef(torch.stack([values[lag:], values[:-lag]]))[0, 1]) < LIMIT / root

    ids = [5, 17, 40, 90, 3]
    row = {"prompt_ids": ids[:1], "completion_ids": ids[1:]}
    (scored,) = answers([row], "score", f"model={shape}", "init=random", "precision=f32")
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert scored["logprobs"] == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
