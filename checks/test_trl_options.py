"""The options and defaults of the installed TRL, as `cohort train --dry-run` reads them."""

import dataclasses
import json

import pytest
import yaml
from driver import cohort
from trl import DatasetMixtureConfig, DistillationConfig, ModelConfig, ScriptArguments, SFTConfig

TASK = {
    "model_name_or_path": "m",
    "dataset_name": "some/data",
    "dataset_train_split": "train",
    "output_dir": "o",
}
TRAINERS = [
    pytest.param(SFTConfig, {"algorithm": "sft"}, id="sft"),
    pytest.param(DistillationConfig, {"teacher_model_name_or_path": "some/teacher"}, id="distillation"),
]


def defaults(config):
    def default(field):
        return field.default_factory() if field.default is dataclasses.MISSING else field.default

    return {field.name: default(field) for field in dataclasses.fields(config) if field.init}


def resolved(folder, options):
    file = folder / "trl.yaml"
    file.write_text(json.dumps(options))
    return yaml.safe_load(cohort("train", "--config", str(file), "--dry-run"))


@pytest.mark.parametrize(("config", "sign"), TRAINERS)
def test_every_option_is_known_and_its_default_changes_nothing(tmp_path, config, sign):
    """So Cohort's defaults in the dialect are TRL's."""
    options = {}
    for part in [config, ModelConfig, ScriptArguments, DatasetMixtureConfig]:
        options |= defaults(part)
    # Unless it is asked for a number of steps, Cohort saves by the clock.
    del options["save_steps"]
    written_out = resolved(tmp_path, options | TASK | sign)
    left_out = resolved(tmp_path, TASK | sign)
    # TRL's `none` is a name for no tracker.
    assert written_out.pop("report_to") == ["none"]
    assert left_out.pop("report_to") == []
    # Unset, `data.text` means `text`.
    for settings in [written_out, left_out]:
        settings["data"]["text"] = settings["data"]["text"] or "text"
    assert written_out == left_out
