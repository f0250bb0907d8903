"""The device's limits, and how much of its memory a run takes."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

from measure import Measured

from gpu_stages.trial import Trial


@dataclass(frozen=True)
class Limits:
    tflops: float
    terabytes_a_second: float


# Dense bf16, from NVIDIA's data sheets for the SXM parts.
DATA_SHEETS = {
    "NVIDIA A100-SXM4-80GB": Limits(312, 2.039),
    "NVIDIA H100 80GB HBM3": Limits(989, 3.35),
    "NVIDIA H200": Limits(989, 4.8),
}
# Cohort prints the free memory to a tenth of a GB.
ROUNDING_GB = 0.05


@dataclass(frozen=True)
class Gpu:
    name: str
    free_gb: float


def latest_gpu(trial: Trial) -> Gpu:
    """As the stage's latest run found it, before it allocated anything."""
    name, free_gb = re.findall(r"^model: .* on (.+) \(([\d.]+) GB free\)", trial.log(), re.MULTILINE)[-1]
    return Gpu(name, float(free_gb))


def limits(trial: Trial) -> Limits | None:
    if trial.options.limits:
        return Limits(*trial.options.limits)
    return DATA_SHEETS.get(latest_gpu(trial).name) if trial.options.device == "cuda" else None


def with_memory_check(trial: Trial, train: Callable[[], Measured]) -> Measured:
    """Calls `train`, and requires that its run's peak memory is within the plan."""
    if trial.options.device == "cuda":
        run, least_free_gb = watch_gpu(train)
        gpu = latest_gpu(trial)
        trial.record(gpu=gpu.name)
        peak_gb = gpu.free_gb - least_free_gb
        allowed_gb = run.planned_gb + ROUNDING_GB
    else:
        run = train()
        peak_gb = run.peak_gb
        allowed_gb = run.planned_gb
    trial.record(peak_gb=peak_gb, planned_gb=run.planned_gb)
    trial.require(peak_gb <= allowed_gb, "the peak memory is above the plan")
    # The weights alone take this, so less means that another device was watched.
    trial.require(peak_gb + ROUNDING_GB >= run.plan["weight_bytes"] / 1e9, "the peak memory was not measured")
    return run


def watch_gpu(train: Callable[[], Measured]) -> tuple[Measured, float]:
    """The run, and the fewest GB that were free during it."""
    import torch

    # The first reading makes this process's own context, which Cohort then finds taken.
    free_bytes = [torch.cuda.mem_get_info()[0]]
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            free_bytes.append(torch.cuda.mem_get_info()[0])

    threading.Thread(target=watch, daemon=True).start()
    try:
        return train(), min(free_bytes) / 1e9
    finally:
        is_over.set()
