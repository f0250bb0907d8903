"""The scripts of examples/trl, as source that a check or a benchmark can adapt."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "examples/trl"
SCRIPTS = ["quickstart.py", "gsm8k_xml.py", "lora.ipynb", "tool_user.py", "sft_then_grpo.py"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"


def source_of(script: str, replacements: dict[str, str]) -> str:
    source = (FOLDER / script).read_text()
    if script.endswith(".ipynb"):
        cells = json.loads(source)["cells"]
        source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for old, new in replacements.items():
        source = source.replace(old, new)
    return source
