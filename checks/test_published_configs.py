"""The configs of published models, shrunk, give the same model here as in transformers.

Each entry has what its model's `config.json` on the hub says beyond its sizes, spelt as there. To check
whole files too, put them in a folder, and name it in COHORT_CONFIGS.
"""

import json
import os
import shutil
from pathlib import Path

import peer
import pytest
import torch
from driver import TINY_MODELS, answers
from transformers import AutoConfig

QWEN3_5 = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 2,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10_000_000,
        "rope_type": "default",
    },
}
PHI = {"model_type": "phi3", "rope_theta": 10_000.0, "original_max_position_embeddings": 4096}
PUBLISHED = {
    "Qwen/Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": QWEN3_5
        | {"mlp_only_layers": [], "linear_num_value_heads": 16, "tie_word_embeddings": True},
        "vision_config": {"model_type": "qwen3_5"},
    },
    "Qwen/Qwen3.6-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": QWEN3_5
        | {"num_experts": 256, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001},
        "vision_config": {"model_type": "qwen3_5_moe"},
    },
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "max_window_layers": 48,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "rope_scaling": None,
        "rope_theta": 1e6,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "google/gemma-3-1b-it": {
        "model_type": "gemma3_text",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 10_000,
        "rope_scaling": None,
        "rope_theta": 1_000_000,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    },
    "google/gemma-3-4b-it": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False},
    },
    "microsoft/Phi-3-mini-4k-instruct": PHI | {"rope_scaling": None, "sliding_window": 2047},
    "microsoft/Phi-4-mini-instruct": PHI
    | {
        "lm_head_bias": False,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.75,
        # Its factors are for a larger head, so `shrunk` makes up others.
        "rope_scaling": {"type": "longrope"},
        "sliding_window": 262_144,
        "tie_word_embeddings": True,
    },
    "mistralai/Mistral-7B-v0.1": {"model_type": "mistral", "rope_theta": 10_000.0, "sliding_window": 4096},
}
# No published model turns these on.
WINDOWS = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 2}
CONFIGS = PUBLISHED | {
    f"{name}, with windows": WINDOWS | {"model_type": name}
    for name in ["qwen2", "qwen3", "qwen3_moe", "smollm3"]
}
if "COHORT_CONFIGS" in os.environ:
    CONFIGS |= {
        file.stem: json.loads(file.read_bytes()) for file in Path(os.environ["COHORT_CONFIGS"]).glob("*.json")
    }

LAYERS = 6
HEAD = 16
WINDOW = 24
SHORT_CONTEXT = 64
SIZES = {
    "vocab_size": 300,
    "hidden_size": 4 * HEAD,
    "intermediate_size": 24,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_hidden_layers": 1, "num_heads": 2}


def shrunk(config):
    """The sizes of heads stay, where a config or its family sets them."""
    if "text_config" in config:
        vision = config["vision_config"] | VISION_SIZES | {"num_attention_heads": 2}
        return config | {"text_config": shrunk(config["text_config"]), "vision_config": vision}
    small = config | SIZES
    if "layer_types" in config:
        small["layer_types"] = config["layer_types"][:LAYERS]
    if config.get("sliding_window") and config["sliding_window"] <= 4096:
        small["sliding_window"] = WINDOW
    if "linear_num_key_heads" in config:
        small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    if "num_experts" in config or config.get("model_type") == "qwen3_moe":
        small |= {"num_experts": 12, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    if is_long_rope(config):
        pairs = range(int(HEAD * config.get("partial_rotary_factor", 1)) // 2)
        factors = {
            "short_factor": [1 + pair / 8 for pair in pairs],
            "long_factor": [1.5**pair for pair in pairs],
        }
        small |= {
            "rope_scaling": config["rope_scaling"] | factors,
            "original_max_position_embeddings": SHORT_CONTEXT,
        }
    return small


def is_long_rope(config):
    return (config.get("rope_scaling") or {}).get("type") == "longrope"


def write_model(config, folder):
    """transformers makes the weights. The config stays as it was written."""
    shutil.copytree(TINY_MODELS / "qwen3", folder, ignore=shutil.ignore_patterns("model*"))
    (folder / "config.json").write_text(json.dumps(config))
    read = AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = peer.loader(read).from_config(read, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        # Large enough that positions and routing matter, and with states that last.
        parameter.data += torch.randn_like(parameter) * 0.1 - (5 if name.endswith("A_log") else 0)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shrunk_model_agrees_with_transformers(name, tmp_path):
    folder = tmp_path / "model"
    write_model(shrunk(CONFIGS[name]), folder)
    model = peer.load(folder)
    # transformers takes the long factors for the longer of these.
    lengths = (
        {"false": SHORT_CONTEXT, "true": 2 * SHORT_CONTEXT} if is_long_rope(CONFIGS[name]) else {"false": 90}
    )
    for long_rope, length in lengths.items():
        ids = torch.randint(280, (length,)).tolist()
        row = {"prompt_ids": ids[:3], "completion_ids": ids[3:]}
        (scored,) = answers([row], "score", f"model={folder}", "precision=f32", f"long_rope={long_rope}")
        gap = peer.largest_gap(model, [row | scored])
        print(f"largest gap: {gap:.1e}")
        assert gap <= 1e-4
