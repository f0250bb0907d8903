"""Where a GPU's time goes in a training step, kernel by kernel. It needs g++, and PyTorch built for CUDA 13.

The step is that of gpu.py's stage `steps`. Settings such as `lora.rank=16` change it. Logging delays
each launch of a graph by about a microsecond a kernel, which shows as idle time.
"""

import argparse
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_stages.trial import Scale
from measure import HERE, table, training_command
from random_model import write_model
from shapes import SHAPES
from workloads import DENSE, ROOT

ROWS_SHOWN = 24


@dataclass(frozen=True, order=True)
class Kernel:
    # In nanoseconds.
    end: int
    start: int
    name: str


def package_file(package: str, name: str) -> Path:
    return next(Path(file.locate()) for file in files(package) or [] if file.name.startswith(name))


def build_logger(folder: Path) -> Path:
    logger = folder / "kernel_log.so"
    cupti = package_file("nvidia-cuda-cupti", "libcupti.so")
    headers = [package_file("nvidia-cuda-cupti", "cupti.h"), package_file("triton", "cuda.h")]
    options = ["-shared", "-fPIC", f"-Wl,-rpath,{cupti.parent}", *(f"-I{file.parent}" for file in headers)]
    subprocess.run(["g++", *options, HERE / "kernel_log.cpp", cupti, "-o", logger], check=True)
    return logger


def read_log(log: Path) -> list[Kernel]:
    fields = (line.split(" ", 2) for line in log.read_text().splitlines())
    return sorted(Kernel(int(end), int(start), name) for start, end, name in fields)


def after_last(kernels: list[Kernel], name: str) -> int:
    return 1 + max(i for i, kernel in enumerate(kernels) if kernel.name == name)


def show(phase: str, kernels: list[Kernel]) -> None:
    """Kernels overlap, so each is charged only for the time after the one before it has ended."""
    nanoseconds = defaultdict(list)
    clock = kernels[0].start
    for kernel in kernels:
        if kernel.start > clock:
            nanoseconds["(idle)"].append(kernel.start - clock)
        nanoseconds[kernel.name].append(kernel.end - max(clock, kernel.start))
        clock = kernel.end
    whole = clock - kernels[0].start
    row = table(f"{phase}: {whole / 1e6:.0f} ms | Share | Milliseconds | Times | Microseconds each")
    for name, times in sorted(nanoseconds.items(), key=lambda item: -sum(item[1]))[:ROWS_SHOWN]:
        total = sum(times)
        each = total / len(times)
        row(name[:60], f"{total / whole:.1%}", f"{total / 1e6:.1f}", str(len(times)), f"{each / 1e3:.1f}")


def show_last_step(kernels: list[Kernel]) -> None:
    update_start = after_last(kernels, "sample")
    step_start = after_last(kernels[:update_start], "adamw")
    # The step before rounds its new weights after AdamW. Sampling begins by computing rotations.
    step_start = next(i for i in range(step_start, update_start) if kernels[i].name == "rotations")
    show("Sampling", kernels[step_start:update_start])
    show("The update", kernels[update_start : after_last(kernels, "adamw")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="for `cohort train`")
    parser.add_argument("--cohort", default=ROOT / "target/release/cohort", help="default: %(default)s")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen2.5-1.5B", help="default: %(default)s")
    options = parser.parse_args()
    workload = replace(DENSE, prompts=Scale.prompts, max_tokens=Scale.max_tokens, device="cuda", steps=2)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = folder / "model"
        log = folder / "kernels.log"
        write_model(SHAPES[options.shape], model)
        inputs = argparse.Namespace(
            cohort=options.cohort, model=model, gsm8k=model / "prompts.jsonl", steps=None
        )
        logging = {"CUDA_INJECTION64_PATH": str(build_logger(folder)), "KERNEL_LOG": str(log)}
        command = [*training_command(workload, inputs, folder / "run"), *options.settings]
        subprocess.run(command, env=os.environ | logging, check=True)
        show_last_step(read_log(log))


if __name__ == "__main__":
    main()
