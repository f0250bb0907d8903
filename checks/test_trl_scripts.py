"""The examples for `cohort.trl` run, on a tiny model. `bench/trl_scripts.py` compares what they learn."""

import html
import json
import re
import shutil

import nbclient
import nbformat
import pytest
from driver import TINY_MODELS
from scripts import FOLDER, SCRIPTS, SMALL_MODEL, TOOL_MODEL, source_of
from tool_caller import TEMPLATE

MODEL = str(TINY_MODELS / "llama")


def shortened(source):
    return re.sub(r"max_steps=\d+", "max_steps=2", source.replace(SMALL_MODEL, MODEL))


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script.endswith(".py")])
def test_a_script_runs_with_either_import(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODEL, "with-tools")
    (tmp_path / "with-tools/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "train.jsonl").write_text((json.dumps({"question": "1 + 1?", "answer": "#### 2"}) + "\n") * 4)
    names = {
        TOOL_MODEL: "with-tools",
        '"openai/gsm8k", "main"': '"json", data_files="train.jsonl", cache_dir="."',
    }
    logs = {}
    for package in ("trl", "cohort.trl"):
        members = {}
        source = source_of(script, {**names, "from cohort.trl": f"from {package}", "runs/": f"{package}/"})
        exec(shortened(source), members)
        logs[package] = members["trainer"].state.log_history
    assert (
        [line["step"] for line in logs["cohort.trl"]] == [line["step"] for line in logs["trl"]] == [1, 2, 2]
    )
    theirs = {
        name for name in logs["trl"][0] if name.startswith(("reward", "tools", "loss", "grad", "learning"))
    }
    assert theirs <= logs["cohort.trl"][0].keys() <= logs["trl"][0].keys()


def test_the_notebook_shows_progress_and_the_report_and_can_train_again(tmp_path):
    notebook = nbformat.reads(shortened((FOLDER / "lora.ipynb").read_text()), as_version=4)
    (training,) = [cell for cell in notebook.cells if "trainer.train()" in cell.source]
    again = nbformat.v4.new_code_cell(training.source)
    notebook.cells.append(again)
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, cell_index):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, cell, cell_index)

    Client(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(markup.startswith('<progress value="1" max="2">') for markup in shown)
    for cell, folder in ((training, "sums-lora-earlier-1"), (again, "sums-lora")):
        (frame,) = [
            output.data["text/html"] for output in cell.outputs if output.output_type == "display_data"
        ]
        assert html.escape((tmp_path / "runs" / folder / "report.html").read_text()) in frame
    assert (tmp_path / "runs/sums-adapter/adapter_model.safetensors").is_file()
