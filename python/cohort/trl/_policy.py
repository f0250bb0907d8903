"""The model under training. It is a name until somebody needs it as an object of transformers or PEFT."""

import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cohort._binary import Error
from cohort._earlier_run import Place
from cohort._inputs import Inputs
from cohort.trl import _loaded
from cohort.trl._callbacks import elsewhere

# Of a `LoraConfig`: those that become options, and those that change nothing here.
KNOWN_LORA_FIELDS = {
    *("r", "lora_alpha", "target_modules", "target_parameters", "lora_dropout", "use_rslora"),
    *(
        "task_type",
        "peft_type",
        "peft_version",
        "base_model_name_or_path",
        "inference_mode",
        "runtime_config",
    ),
}


class Policy:
    def __init__(self, model: Any, tokenizer: Any, peft_config: Any, loading: dict[str, Any]) -> None:
        is_named = isinstance(model, str | os.PathLike)
        # A hub id, or a folder.
        self.source: str | Place | None = None
        if is_named:
            self.source = Place(model) if os.path.exists(model) else os.fspath(model)
        self.loaded: Any = None if is_named else model
        self.tokenizer = tokenizer
        self.tokenizer_source: Place | None = None
        # The adapter that is yet to be made.
        self.peft_config = peft_config
        self.loading = loading
        if not is_named:
            _loaded.check(model, peft_config)
        if peft_config is not None:
            check_is_plain_lora(peft_config)
        if not is_named or is_loaded_for_its_adapter(model, peft_config):
            self.load()

    @property
    def name(self) -> str:
        return os.fspath(self.source) if self.source is not None else str(self.loaded.config.name_or_path)

    def load(self) -> Any:
        if self.loaded is None:
            self.loaded = _loaded.load(self.name, self.loading)
        if self.peft_config is not None:
            self.loaded = _loaded.with_adapter(self.loaded, self.peft_config)
            self.peft_config = None
        return self.loaded

    def load_tokenizer(self) -> Any:
        if self.tokenizer is None:
            self.tokenizer = self.own_tokenizer()
        return self.tokenizer

    def own_tokenizer(self) -> Any:
        return _loaded.load_tokenizer(os.fspath(self.tokenizer_source or self.name))

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        """They name the model as it is now, with whatever the script has done to it and to its tokenizer."""
        template = {}
        if self.loaded is None and self.tokenizer is not None:
            own = self.own_tokenizer()
            if not _loaded.have_same_tokens(own, self.tokenizer):
                self.load()
            elif self.tokenizer.chat_template != own.chat_template:
                template = {"chat_template": _loaded.store_template(self.tokenizer, inputs)}
        if self.loaded is not None:
            return _loaded.store(self.loaded, self.load_tokenizer(), inputs)
        return {"model": self.source, **template, **self.new_adapter()}

    def new_adapter(self) -> dict[str, Any]:
        config = self.peft_config
        if config is None:
            return {}
        return {
            "use_peft": True,
            "lora_r": config.r,
            # Rank-stabilised LoRA divides alpha by the rank's root.
            "lora_alpha": config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1),
            "lora_dropout": config.lora_dropout,
            **({} if config.target_modules is None else {"lora_target_modules": config.target_modules}),
        }

    @contextlib.contextmanager
    def out_of_use(self) -> Iterator[None]:
        """A script that holds the loaded model would take its weights for those under training."""
        with contextlib.ExitStack() as hooks:
            if self.loaded is not None:
                first_layer = self.loaded.get_input_embeddings()
                hooks.enter_context(first_layer.register_forward_pre_hook(lambda *_: elsewhere("model")))
                hooks.enter_context(first_layer.register_state_dict_pre_hook(lambda *_: elsewhere("model")))
            yield

    def take_from(self, model: Path, adapter: Path) -> None:
        """The folders that a run has saved. An earlier version's adapter may lack the tokenizer."""
        trained = adapter if adapter.is_dir() else model
        self.tokenizer_source = Place(model)
        if self.loaded is not None:
            _loaded.read_weights(self.loaded, trained)
        # An option may have given the run another template.
        if self.tokenizer is not None:
            self.tokenizer.chat_template = self.own_tokenizer().chat_template
        self.source = Place(trained)
        self.peft_config = None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.loaded is not None or not self.is_trained():
            self.load().save_pretrained(folder)
            self.load_tokenizer().save_pretrained(folder)
            # PEFT leaves out the first, and transformers knows nothing of the second.
            left_out = Path(
                self.name, _loaded.GENERATION_CONFIG if _loaded.is_peft(self.loaded) else "Modelfile"
            )
            if self.is_trained() and left_out.is_file() and not folder.samefile(self.name):
                shutil.copyfile(left_out, folder / left_out.name)
        elif not folder.samefile(self.name):
            # Otherwise an earlier model's shards, or its single file, might be read in place of these.
            # An adapter replaces no model, so it leaves them.
            if _loaded.base_of(self.name) is None:
                for stale in folder.glob("model*.safetensors*"):
                    stale.unlink()
            of_model = Path(self.tokenizer_source or self.name)
            for file in [*of_model.glob("*token*"), *of_model.glob("*.jinja"), *Path(self.name).iterdir()]:
                if file.is_file():
                    shutil.copyfile(file, folder / file.name)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)

    def is_trained(self) -> bool:
        """Then `source` is all that there is to save, and saving needs no PyTorch."""
        return isinstance(self.source, Place) and self.peft_config is None


def check_is_plain_lora(config: Any) -> None:
    if type(config).__name__ != "LoraConfig":
        raise Error(f"peft_config must be a LoraConfig, not {type(config).__name__}")
    usual = type(config)()
    names = [field.name for field in dataclasses.fields(config) if field.name not in KNOWN_LORA_FIELDS]
    lacking = [name for name in names if (getattr(config, name) or None) != (getattr(usual, name) or None)]
    if lacking:
        raise Error(f"Cohort trains plain LoRA adapters; leave {', '.join(lacking)} out of peft_config")


def is_loaded_for_its_adapter(model: Any, peft_config: Any) -> bool:
    """A named model is, at once, if only PEFT can find the targets: by a pattern, a path or a parameter."""
    if not isinstance(model, str | os.PathLike):
        return False
    if getattr(peft_config, "target_parameters", None):
        return True
    targets = getattr(peft_config, "target_modules", None) or []
    return targets != "all-linear" if isinstance(targets, str) else any("." in name for name in targets)
