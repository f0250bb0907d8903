"""Weights in 4 bits, beside transformers with bitsandbytes."""

import json

import bitsandbytes
import peer
import pytest
import torch
from datasets import Dataset
from driver import DENSE_REWARD, TINY_MODELS, answers, train
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

import cohort.trl

TASK = ["data.train=builtin:arithmetic", f"reward={DENSE_REWARD}", "precision=f32"]
SMALL = ["rollout.prompts=3", "rollout.group_size=4", "rollout.max_tokens=12"]
ROWS = [{"prompt_ids": [5, 17, 90], "completion_ids": [7 * i % 250 + 1 for i in range(40)]}]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


def config_of(**options):
    return BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4", **options})


def load(model, dtype=torch.float32, **options):
    loader = peer.loader(AutoConfig.from_pretrained(model))
    config = config_of(bnb_4bit_compute_dtype=dtype, **options)
    return exact(loader.from_pretrained(model, dtype=dtype, quantization_config=config, device_map="cpu"))


def exact(model):
    """For inference on some processors, bitsandbytes would repack its weights and compute in bf16."""
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def scored(rows, *settings):
    found = answers(rows, "score", *settings)
    return [row | line for row, line in zip(rows, found, strict=True)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole blocks, so it is really held in 4 bits, unlike the fixtures."""
    folder = tmp_path_factory.mktemp("wide")
    config = AutoConfig.from_pretrained(TINY_MODELS / "llama", **WIDE, head_dim=16, initializer_range=0.2)
    torch.manual_seed(0)
    peer.loader(config).from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TINY_MODELS / "llama").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["wide", "llama", "phi3", "gemma3", "qwen3_5"])
def test_quantising_gives_bitsandbytes_weights(family, wide):
    model = wide if family == "wide" else TINY_MODELS / family
    rows = scored(ROWS, f"model={model}", "precision=f32", "quantize=nf4")
    assert peer.largest_gap(load(model), rows) <= 1e-4
    assert peer.largest_gap(peer.load(model), rows) > 0.02


def test_a_real_model_agrees(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    ids = tokenizer("Natalia sold 48 clips in April, and half as many in May. In all she sold 72.").input_ids
    rows = [{"prompt_ids": ids[:2], "completion_ids": ids[2:]}]
    gap = peer.largest_gap(load(smollm2), scored(rows, f"model={smollm2}", "precision=f32", "quantize=nf4"))
    print(f"largest gap {gap:.1e}")
    assert gap <= 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_storage": torch.bfloat16},
        {"bnb_4bit_quant_type": "fp4"},
        # As Unsloth's "dynamic" models leave some layers in 16 bits.
        {"llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp"]},
    ],
    ids=str,
)
def test_a_model_that_bitsandbytes_saved_loads(options, wide, tmp_path):
    theirs = load(wide, **options)
    theirs.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(wide).save_pretrained(tmp_path)
    assert peer.largest_gap(theirs, scored(ROWS, f"model={tmp_path}", "precision=f32")) <= 1e-4


@pytest.mark.parametrize("family", ["wide", "gemma3"])
def test_an_adapter_goes_to_peft_and_the_merged_model_needs_no_bitsandbytes(family, wide, tmp_path):
    model = wide if family == "wide" else TINY_MODELS / family
    theirs = load(model, bnb_4bit_use_double_quant=True)
    theirs.save_pretrained(tmp_path / "bnb-4bit")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "bnb-4bit")
    lora = ["lora.rank=3", "optimizer.lr=0.02", "steps=3"]
    run = train(tmp_path, f"model={tmp_path / 'bnb-4bit'}", *TASK, *SMALL, *lora)
    rows = scored(run.rollouts(3), str(run.folder))
    assert peer.largest_gap(theirs, rows) > 0.1
    assert peer.largest_gap(PeftModel.from_pretrained(theirs, run.folder / "adapter"), rows) <= 1e-3
    assert "quantization_config" not in json.loads((run.model / "config.json").read_text())
    assert peer.largest_gap(peer.load(run.model), rows) <= 1e-3


def test_an_adapter_comes_from_peft_and_has_pytorchs_gradient(wide, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(load(wide), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "start")
    run = train(
        tmp_path,
        f"model={tmp_path / 'start'}",
        "quantize=nf4",
        *TASK,
        *SMALL,
        "algorithm=step_grpo",
        "steps=1",
    )
    rows = run.rollouts(1)
    assert peer.largest_gap(model, rows) <= 1e-3
    loss = -sum(row["advantage"] * peer.score(model, row)[0].sum() for row in rows)
    (loss / sum(len(row["completion_ids"]) for row in rows)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert run.steps()[0]["grad_norm"] == pytest.approx(norm, rel=1e-3)


def test_a_model_with_a_part_missing_is_refused(wide, tmp_path):
    load(wide).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(wide).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight.absmax"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(AssertionError, match=r"up_proj\.weight\.absmax` is missing"):
        scored(ROWS, f"model={tmp_path}")


@pytest.mark.parametrize("way", ["argument", "model_init_kwargs", "loaded"])
def test_a_trl_script_trains_on_the_quantised_model(way, wide, tmp_path, capfd):
    config = config_of(bnb_4bit_quant_type="fp4")
    options = {"model_init_kwargs": {"quantization_config": config}} if way == "model_init_kwargs" else {}
    trainer = cohort.trl.SFTTrainer(
        model=load(wide) if way == "loaded" else str(wide),
        args=cohort.trl.SFTConfig(
            str(tmp_path), bf16=False, use_cpu=True, max_steps=1, logging_steps=1, **options
        ),
        train_dataset=Dataset.from_list([{"text": "one and one are two"}]),
        peft_config=LoraConfig(),
        quantization_config=config if way == "argument" else None,
    )
    loss = trainer.train().training_loss
    ids = AutoTokenizer.from_pretrained(wide)("one and one are two" + trainer.processing_class.eos_token)
    ids = torch.tensor([ids.input_ids])
    assert loss == pytest.approx(load(wide)(ids, labels=ids).loss.item(), abs=1e-4)
    assert ("fp4" in "".join(capfd.readouterr())) == (way != "loaded")
    assert trainer.model.get_base_model().is_loaded_in_4bit


def test_eight_bits_are_refused(wide):
    with pytest.raises(cohort.Error, match="load_in_4bit"):
        cohort.trl.SFTTrainer(
            str(wide), train_dataset=[], quantization_config=BitsAndBytesConfig(load_in_8bit=True)
        )
