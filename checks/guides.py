"""Follows a guide as its reader would: runs the commands on its page, in order, beside the examples."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from driver import BINARY, ROOT

# The binary under test and this Python stand in for what these install. `.ci/installs` checks installing.
INSTALLS = ("cargo install ", "python3 -m venv ", "pip install ")


def page(name: str) -> str:
    return (ROOT / "docs/guides" / f"{name}.md").read_text()


def fenced(language: str, text: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(name: str) -> list[str]:
    lines = "".join(fenced("sh", page(name))).replace("|\n", "|").replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(INSTALLS)]


def follow(name: str, folder: Path, *, settings: str = "", edits: Mapping[str, str] | None = None) -> str:
    """Gives all that the commands printed.

    To shorten a guide, `settings` are added to each `cohort train`, and `edits` are made to the commands.
    """
    script = "\n".join(
        f"{line} {settings}" if line.startswith("cohort train ") else line for line in commands(name)
    )
    for old, new in (edits or {}).items():
        assert old in script, f"{name}.md no longer has `{old}`"
        script = script.replace(old, new)

    if not (folder / "examples").exists():
        shutil.copytree(ROOT / "examples", folder / "examples")
    programs = folder / "bin"
    programs.mkdir()
    (programs / "cohort").symlink_to(BINARY)
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"{script}\n\n{done.stdout}"
    return done.stdout
