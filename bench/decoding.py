"""Tokens a second when decoding alone, for Cohort and for llama.cpp, and the wait for the first token."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import HERE

PROMPT_TOKENS, NEW_TOKENS, TRIES = 32, 96, 3


def generate(cohort: str, model: str, sequences: int, new_tokens: int, *more: str) -> tuple[float, int]:
    """The seconds from launch to the last answer, and the tokens drawn. No two prompts begin alike."""
    lines = "".join(json.dumps({"prompt_ids": [100 + i] * PROMPT_TOKENS}) + "\n" for i in range(sequences))
    command = [cohort, "generate", f"model={model}", "device=cpu", f"rollout.max_tokens={new_tokens}", *more]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdin and child.stdout
        child.stdin.write(lines)
        child.stdin.close()
        answers = [json.loads(child.stdout.readline()) for _ in range(sequences)]
        return time.perf_counter() - start, sum(len(answer["ids"]) for answer in answers)


def cohort_rate(cohort: str, model: str, sequences: int, *more: str) -> float:
    """A run that draws one token stands for loading and for the prompts."""
    (before, first), (seconds, tokens) = (
        min(generate(cohort, model, sequences, count, *more) for _ in range(TRIES))
        for count in (1, 1 + NEW_TOKENS)
    )
    return (tokens - first) / (seconds - before)


def llama_rates(
    program: str, model: str, batches: Sequence[int], threads: int, formats: Sequence[str] = ("F16", "BF16")
) -> dict[int, float]:
    """The best of its `formats`. It draws no tokens, which is in its favour."""
    rates = dict.fromkeys(batches, 0.0)
    for precision in formats:
        with TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            subprocess.run([sys.executable, HERE / "to_gguf.py", model, file, precision], check=True)
            options = {
                "-m": file,
                "-t": threads,
                "-c": max(batches) * (PROMPT_TOKENS + NEW_TOKENS),
                "-npp": PROMPT_TOKENS,
                "-ntg": NEW_TOKENS,
                "-npl": ",".join(map(str, [*batches] * TRIES)),
                "--output-format": "jsonl",
            }
            command = [program, *(str(word) for option in options.items() for word in option)]
            for line in subprocess.check_output(command, text=True).splitlines():
                if line.startswith("{"):
                    result = json.loads(line)
                    rates[result["pl"]] = max(rates[result["pl"]], result["speed_tg"])
    return rates
