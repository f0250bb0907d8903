"""Models and tokenizers that are objects of transformers or PEFT."""

import json
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from cohort._binary import Error
from cohort._inputs import Inputs
from cohort.trl import _quantization

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"


def is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def check(model: Any, peft_config: Any = None) -> None:
    """Refuses a model of which the script means to train something else than Cohort would."""
    if not hasattr(model, "save_pretrained"):
        raise Error(f"model must be a name, or a model of transformers or PEFT, not {type(model).__name__}")
    if (quantization := getattr(model.config, _quantization.KEY, None)) is not None:
        _quantization.check(_quantization.fields_of(quantization))
    if not is_peft(model):
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        if frozen and peft_config is None:
            raise Error(f"{frozen[0]} is frozen, but Cohort trains all weights, or else a LoRA adapter")
        return
    if peft_config is not None:
        raise Error(
            "the model has an adapter already; leave out peft_config, or call merge_and_unload() first"
        )
    if len(model.active_adapters) != 1:
        raise Error("Cohort trains one adapter; choose it with model.set_adapter(NAME)")
    if any(getattr(module, "merged", False) for module in model.modules()):
        raise Error("the adapter is merged into the model; call model.unmerge_adapter() first")
    for name, weight in model.named_parameters():
        if weight.requires_grad and ".lora_" not in name:
            raise Error(f"{name} is trainable, but beside a LoRA adapter Cohort trains nothing")


def base_of(name: str) -> str | None:
    """`None` unless `name` is an adapter's folder."""
    config = Path(name, ADAPTER_CONFIG)
    return str(json.loads(config.read_bytes())["base_model_name_or_path"]) if config.is_file() else None


def load(name: str, loading: dict[str, Any]) -> Any:
    import transformers

    # As in TRL, the weights are in f32 unless the script says otherwise.
    loading = loading if loading.keys() & {"dtype", "torch_dtype"} else {"dtype": "float32", **loading}
    if (base := base_of(name)) is None:
        if fields := loading.get(_quantization.KEY):
            loading = {**loading, _quantization.KEY: transformers.BitsAndBytesConfig.from_dict(fields)}
        # As in TRL, a model keeps its vision tower, and an adapter's names then fit it.
        config = transformers.AutoConfig.from_pretrained(name, revision=loading.get("revision", "main"))
        has_vision = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        return kind.from_pretrained(name, **loading)
    import peft

    model = peft.PeftModel.from_pretrained(load(base, loading), name, is_trainable=True)
    read_generation_config(model, Path(name))
    return model


def with_adapter(model: Any, peft_config: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft_config)


def load_tokenizer(name: str) -> Any:
    import transformers

    if not name:
        raise Error("the model was not loaded from anywhere, so give its tokenizer as processing_class")
    if not Path(name, "tokenizer.json").exists():
        name = base_of(name) or name
    return transformers.AutoTokenizer.from_pretrained(name)


def have_same_tokens(one: Any, other: Any) -> bool:
    def essence(processing_class: Any) -> Any:
        # A script for a model with a vision tower has a processor around its tokenizer.
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        core = json.loads(tokenizer.backend_tokenizer.to_str())
        return {
            **core,
            "padding": None,
            "truncation": None,
            "ends": [tokenizer.bos_token, tokenizer.eos_token],
        }

    return bool(essence(one) == essence(other))


def store_template(tokenizer: Any, inputs: Inputs) -> Path:
    if not isinstance(tokenizer.chat_template, str):
        raise Error("processing_class.chat_template must be one template, as text")

    def write(folder: Path) -> None:
        (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")

    return inputs.store(write) / "chat_template.jinja"


def store(model: Any, tokenizer: Any, inputs: Inputs) -> dict[str, Any]:
    """Gives the settings that name the copies."""
    check(model)
    base = model.get_base_model() if is_peft(model) else model

    def write_base(folder: Path) -> None:
        # PEFT has wrapped each adapted projection in a layer of its own.
        weights = {
            name.replace(".base_layer", ""): weight
            for name, weight in base.state_dict().items()
            if ".lora_" not in name
        }
        if getattr(base, "is_quantized", False):
            save_quantized(base, weights, folder)
        else:
            base.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)

    settings: dict[str, Any] = {"model": inputs.store(write_base)}
    if is_peft(model):
        (name,) = model.active_adapters

        def write_adapter(folder: Path) -> None:
            model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)

        folder = inputs.store(write_adapter)
        settings["lora.adapter"] = folder if name == "default" else folder / name
    return settings


def save_quantized(model: Any, weights: dict[str, Any], folder: Path) -> None:
    """For such a model, `save_pretrained` would pass over the weights that it is given."""
    import safetensors.torch

    # Copies, since tied weights may not share their memory in a file.
    copies = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors", {"format": "pt"})
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def read_weights(model: Any, folder: Path) -> None:
    """In place, since the script holds the same object."""
    import torch

    if is_peft(model):
        (adapter,) = model.active_adapters
        weights = {
            name.replace(f".{adapter}.weight", ".weight"): weight for name, weight in model.named_parameters()
        }
    else:
        weights = model.state_dict()
    with torch.no_grad():
        for name, trained in trained_weights(model, folder, weights.keys()):
            weights[name].copy_(trained)
    read_generation_config(model, folder)


def read_generation_config(model: Any, folder: Path) -> None:
    """So that the model samples and ends its replies as it did in the run that saved `folder`."""
    import transformers

    file = folder / GENERATION_CONFIG
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    base = model.get_base_model() if is_peft(model) else model
    if saved.get("saved_by") == "cohort":
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    elif saved.get("eos_token_id") is not None:
        # Supervised steps sample nothing, but the token that ends a turn may have become an end token.
        base.generation_config.eos_token_id = saved["eos_token_id"]


def trained_weights(model: Any, folder: Path, names: Set[str]) -> Iterator[tuple[str, Any]]:
    """Under the `names` that they have in memory."""
    import safetensors.torch

    files = list(folder.glob("*.safetensors"))
    headers: list[Any] = [safetensors.safe_open(file, "pt") for file in files]
    if is_peft(model) or all(names >= set(header.keys()) for header in headers):
        for file in files:
            yield from safetensors.torch.load_file(file).items()
    else:
        # On loading, transformers fuses experts and renames the parts of a model with a vision tower.
        yield from type(model).from_pretrained(folder, dtype=model.dtype).state_dict().items()
