"""Cohort as it was at a commit, so that a result is never credited to code that did not produce it."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from workloads import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cohort/experiments"
# All that goes into the binary. A commit that changes only docs or benchmarks keeps its results.
SOURCES = ["Cargo.lock", "Cargo.toml", "crates"]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"`git {' '.join(arguments)}` failed; the experiments need a clone that has that commit")
    return done.stdout


@dataclass(frozen=True)
class Code:
    commit: str
    key: str

    @staticmethod
    def at(commit: str | None) -> "Code":
        """`None` is the checkout."""
        if commit is None and git("status", "--porcelain", *SOURCES):
            sys.exit(
                "results are stored by their code: commit your changes, or pass --commit to leave them out"
            )
        commit = git("rev-parse", "--verify", f"{commit or 'HEAD'}^{{commit}}").decode().strip()
        return Code(commit, digest(git("ls-tree", commit, *SOURCES)))

    @property
    def binary(self) -> Path:
        return CACHE / self.key / "cohort"

    def build(self) -> None:
        with TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x"], input=git("archive", self.commit), cwd=folder, check=True)
            command = ["cargo", "build", "--release", "--locked", "--target-dir", "target"]
            subprocess.run(command, cwd=folder, check=True)
            self.binary.parent.mkdir(parents=True, exist_ok=True)
            whole = shutil.copy(Path(folder, "target/release/cohort"), self.binary.with_suffix(".new"))
            Path(whole).replace(self.binary)
