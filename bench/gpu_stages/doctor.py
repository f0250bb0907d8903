"""`cohort doctor`: every operation against the reference, and the speed of the main ones."""

import subprocess
import sys

from gpu_stages.trial import Trial


def run(trial: Trial) -> None:
    status = subprocess.call([trial.options.cohort, "doctor", "--python", sys.executable])
    report = trial.log()
    on_gpu = report.partition("\nGPU 0: ")[2]
    # The CPU's part is in the log.
    trial.record(gpu_report=on_gpu.splitlines(), checks_passed=report.count("operations match the reference"))
    trial.require(status == 0, f"cohort doctor exited with {status}")
    # It is content with a machine that has no GPU.
    checked = on_gpu if trial.options.device == "cuda" else report
    trial.require("operations match the reference" in checked, "the device was not checked")
