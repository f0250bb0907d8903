"""LoRA beside PEFT."""

import peer
import pytest
import torch
from driver import DENSE_REWARD, FAMILIES, TINY_MODELS, answers, train
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

TASK = ["data.train=builtin:arithmetic", f"reward={DENSE_REWARD}", "precision=f32"]
SMALL = ["rollout.prompts=3", "rollout.group_size=4", "rollout.max_tokens=12"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def scored(rows, *settings):
    found = answers(rows, "score", "precision=f32", *settings)
    return [row | line for row, line in zip(rows, found, strict=True)]


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        # PEFT would take the names of this one's dense layer to mean the experts too.
        *((family, "null") for family in FAMILIES if family != "qwen3_moe"),
        ("qwen3_moe", "q_proj,v_proj"),
        ("qwen3_moe", "experts,router"),
        ("granitemoe", "o_proj,experts,router"),
    ],
)
def test_peft_loads_the_adapter_and_agrees_with_the_merged_model(family, targets, tmp_path):
    base = TINY_MODELS / family
    lora = ["lora.rank=3", f"lora.targets={targets}"]
    run = train(tmp_path, f"model={base}", *TASK, *SMALL, *lora, "optimizer.lr=0.02", "steps=3")
    rows = scored(run.rollouts(3), str(run.folder))
    adapted = PeftModel.from_pretrained(peer.load(base), run.folder / "adapter")
    gaps = [peer.largest_gap(model, rows) for model in (adapted, peer.load(run.model), peer.load(base))]
    print("largest gaps to PEFT, the merged model and the base: {:.1e}, {:.1e}, {:.1e}".format(*gaps))
    assert max(gaps[:2]) <= 1e-3
    assert gaps[2] > 0.1
    adapted_experts = [
        name for name, _ in adapted.named_parameters() if ".experts." in name and "lora" in name
    ]
    assert bool(adapted_experts) == ("experts" in targets)


def test_an_adapter_on_the_text_model_alone_keeps_its_names(tmp_path):
    def text_model():
        return AutoModelForCausalLM.from_pretrained(TINY_MODELS / "qwen3_5", dtype=torch.float32)

    get_peft_model(text_model(), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "start")
    run = train(tmp_path, f"model={tmp_path / 'start'}", *TASK, *SMALL, "optimizer.lr=0.02", "steps=3")
    adapted = PeftModel.from_pretrained(text_model(), run.folder / "adapter")
    assert peer.largest_gap(adapted, scored(run.rollouts(3), str(run.folder))) <= 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": r".*\.(k_proj|o_proj|down_proj)"}),
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("qwen3_5_moe_text", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        # Here PEFT adapts the routers too, and the experts' fused gate and up with twice the rank.
        ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("granitemoe", {"target_modules": [], "target_parameters": EXPERTS}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    ],
)
def test_a_peft_adapter_is_trained_with_pytorchs_gradient(family, options, tmp_path):
    """As in test_replay.py, clipping makes AdamW's step proportional to the gradient."""
    torch.manual_seed(0)
    base, clip = TINY_MODELS / family, 4e-9
    model = get_peft_model(peer.load(base), LoraConfig(r=5, lora_alpha=3, init_lora_weights=False, **options))
    # As training on text leaves it.
    for name, parameter in model.named_parameters():
        if ".visual." in name and "lora" in name:
            parameter.requires_grad_(False).zero_()
    model.save_pretrained(tmp_path / "start")
    run = train(
        tmp_path,
        *[f"model={tmp_path / 'start'}", *TASK, *SMALL, "algorithm=step_grpo", "steps=1"],
        *["optimizer.lr=1", f"optimizer.max_grad_norm={clip}"],
    )
    rows, trained = run.rollouts(1), {n: p for n, p in model.named_parameters() if p.requires_grad}
    loss = -sum(row["advantage"] * peer.score(model, row)[0].sum() for row in rows)
    (loss / sum(len(row["completion_ids"]) for row in rows)).backward()
    before = {name: parameter.detach().clone() for name, parameter in trained.items()}
    norm = torch.nn.utils.clip_grad_norm_(trained.values(), clip).item()
    torch.optim.AdamW(trained.values(), lr=1, weight_decay=0).step()

    ours = dict(PeftModel.from_pretrained(peer.load(base), run.folder / "adapter").named_parameters())
    error = max(((ours[n] - p).norm() / (p - before[n]).norm()).item() for n, p in trained.items())
    print(f"relative error {error:.1e}")
    assert error <= 1e-3
    assert run.steps()[0]["grad_norm"] == pytest.approx(norm, rel=1e-3)


@pytest.mark.long
def test_lora_learns_the_quickstart(smollm2, tmp_path):
    before, *_, after = train(tmp_path, "quickstart", "lora.rank=16", "optimizer.lr=2e-4").accuracies()
    print(f"accuracy from {before:.1%} to {after:.1%}")
    assert after - before >= 0.2


@pytest.mark.long
def test_granites_experts_learn_with_lora(tmp_path):
    settings = ["model=ibm-granite/granite-3.1-1b-a400m-instruct", "lora.rank=16", "optimizer.lr=2e-4"]
    # The game, since this model starts at 98% on the quickstart's arithmetic.
    run = train(tmp_path, "agent_quickstart", *settings)
    before, *_, after = run.accuracies()
    print(f"accuracy from {before:.1%} to {after:.1%}")
    assert after - before >= 0.1
    assert {step["logprob_gap"] for step in run.steps()} == {0}
