"""A `BitsAndBytesConfig`, for a model that the trainer loads by its name."""

from typing import Any

from cohort._binary import Error
from cohort._display import make_display

KEY = "quantization_config"
# What `quantize=nf4` is, in the words of a config.
AS_HELD = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": False}


def take(loading: dict[str, Any], given: Any, is_named: bool) -> dict[str, Any]:
    """Gives the options that a config stands for, and puts it into `loading` as Cohort honours it."""
    if given is not None and loading.get(KEY) is not None:
        raise Error(f"give {KEY} either to the trainer or in model_init_kwargs, and not in both")
    config = loading.get(KEY) if given is None else given
    if config is None:
        return {}
    if not is_named:
        make_display().say(f"note: as in TRL, {KEY} is passed over, since the model is already loaded")
        return {}
    fields = fields_of(config)
    check(fields)
    if set(fields.get("llm_int8_skip_modules") or ["lm_head"]) != {"lm_head"}:
        raise Error(
            "Cohort quantises every projection; leave out llm_int8_skip_modules, or pass a loaded model"
        )
    loading[KEY] = {**fields, **AS_HELD}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": fields.get("bnb_4bit_quant_type", "fp4"),
        "use_bnb_nested_quant": fields.get("bnb_4bit_use_double_quant", False),
    }


def fields_of(config: Any) -> dict[str, Any]:
    return dict(config if isinstance(config, dict) else config.to_dict())


def check(fields: dict[str, Any]) -> None:
    if fields.get("quant_method", "bitsandbytes") != "bitsandbytes" or not fields.get("load_in_4bit"):
        raise Error(f"the only {KEY} that Cohort has is BitsAndBytesConfig(load_in_4bit=True)")
