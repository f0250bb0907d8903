"""Measure Cohort on the CPU, beside its peers and the machine's limits.

Progress goes to stderr, and Markdown tables to stdout. docs/performance.md explains them.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import harmonic_mean
from tempfile import TemporaryDirectory

import decoding
from arithmetic import MATRICES, Doctor, Sizes
from measure import HERE, Measured, common_options, read_lines, run_cohort, run_trl, table
from time_to_goal import GOAL, cohort_to_goal, trl_to_goal
from workloads import DENSE, DENSE_LORA, GSM8K, LONG_ANSWERS, MODEL_WITH_EXPERTS, QUICKSTART, Workload

PARTS = ["products", "workloads", "long", "families", "decoding", "quantized", "launch", "waited", "growth"]
STEP_COLUMNS = "Seconds a step | Sampling | Update | Rows trained | Peak memory | Planned"
SMOLLM2_SHAPE = "SmolLM2-135M"


def beside(ours: Measured, trl: Measured) -> list[str]:
    """The cells for TRL's seconds and memory, and for how many times faster Cohort is."""
    seconds = trl.mean("seconds")
    return [f"{seconds:.1f}", f"{trl.peak_gb:.2f} GB", f"{seconds / ours.mean('seconds'):.1f}"]


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.cohort = options, str(options.cohort)
        self.scratch = scratch
        self.random_model = cache(lambda shape: self.write_random_model(shape, scratch / shape))
        self.doctor = Doctor.run(self.cohort) or sys.exit("`cohort doctor` measured nothing")
        path, peak, bandwidth = self.doctor.path, self.doctor.peak, self.doctor.bandwidth
        print(f"{path}: {peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")

    def write_random_model(self, shape: str, folder: Path) -> argparse.Namespace:
        """Elsewhere, since a child's peak memory starts at the size of its parent."""
        subprocess.run([sys.executable, HERE / "random_model.py", shape, folder], check=True)
        changes = {"model": str(folder), "gsm8k": str(folder / "prompts.jsonl")}
        return argparse.Namespace(**vars(self.options) | changes)

    def flops(self, run: Measured, has_adapter: bool = False) -> tuple[float, float]:
        """The least that a step's sampling and its update need: one forward pass in all, and one backward."""
        sizes, steps = Sizes.of(run.model_config), [run.rollouts_of(step) for step in run.steps]
        sampled = sum(map(sizes.forward_flops, steps))
        trained = sum(sizes.forward_flops(row for row in rows if row["advantage"]) for rows in steps)
        return sampled / len(steps), (1 if has_adapter else 2) * trained / len(steps)

    def step_cells(self, run: Measured, has_adapter: bool = False) -> list[str]:
        def with_share(seconds: float, flops: float) -> str:
            return f"{seconds:.1f} ({flops / seconds / self.doctor.peak:.0%})"

        sampling, update = self.flops(run, has_adapter)
        return [
            with_share(run.mean("seconds"), sampling + update),
            with_share(run.mean("rollout_seconds"), sampling),
            with_share(run.mean("update_seconds"), update),
            f"{run.mean('trained_share'):.0%}",
            f"{run.peak_gb:.2f} GB",
            f"{run.planned_gb:.2f} GB",
        ]

    def products(self) -> None:
        row = table("GFLOP/s, and share of the peak | Peak | Forward | Input gradient | Weight gradient")

        # Each product counts by its share of the model's weights.
        sizes = {name: count * outputs * inputs for name, (count, _, outputs, inputs) in MATRICES.items()}

        def show(name: str, peak: float, rates: dict[tuple[str, str], float]) -> None:
            kinds = dict.fromkeys(product for _, product in rates)
            means = [
                harmonic_mean([rates[matrix, kind] for matrix in sizes], sizes.values()) for kind in kinds
            ]
            row(name, f"{peak / 1e9:.0f}", *(f"{mean / 1e9:.0f} ({mean / peak:.0%})" for mean in means))

        doctors = {self.doctor.path: self.doctor}
        for path in (
            ["avx512bf16", "avx512", "avx2"] if self.doctor.path.startswith(("amx", "avx512")) else []
        ):
            if path not in doctors and (doctor := Doctor.run(self.cohort, path)):
                doctors[path] = doctor
        for path, doctor in doctors.items():
            show(f"Cohort, {path}", doctor.peak, doctor.products)
        # Without instructions for it, PyTorch's bf16 is far slower than its f32.
        for precision in ["bfloat16", "float32"] if "avx512bf16" in doctors else ["float32"]:
            lines = subprocess.check_output(
                [sys.executable, HERE / "torch_products.py", precision]
            ).splitlines()
            rates = {(matrix, product): rate for matrix, product, rate in map(json.loads, lines)}
            show(f"PyTorch, {precision}", self.doctor.peak, rates)

    def workloads(self) -> None:
        row = table(f"Workload | {STEP_COLUMNS} | TRL's seconds | TRL's memory | Times faster")
        peer, seconds = cache(lambda workload: run_trl(workload, self.options)), {}
        for workload, more in [(QUICKSTART, []), (GSM8K, []), (DENSE, []), (DENSE, ["memory=3.5GB"])]:
            # TRL computes every row, so the reward does not change its time.
            trl = peer(DENSE if workload == GSM8K else workload).warm()
            ours = run_cohort(workload, self.options, *more)
            name = " ".join([workload.name, *more])
            row(f"`{name}`", *self.step_cells(ours), *beside(ours, trl))
            if not more:
                seconds[name] = {"TRL": trl.mean("seconds"), "Cohort": ours.mean("seconds")}
        if self.options.chart:
            subprocess.run(
                [sys.executable, HERE / "chart.py", self.options.chart, json.dumps(seconds)], check=True
            )

    def long(self) -> None:
        """A random model's answers never end."""
        row = table(f"Workload | {STEP_COLUMNS}")
        row("`long`", *self.step_cells(run_cohort(LONG_ANSWERS, self.random_model(SMOLLM2_SHAPE))))

    def families(self) -> None:
        row = table(f"Model, with LoRA | {STEP_COLUMNS} | TRL's seconds | TRL's memory | Times faster")
        models = {
            "Qwen3.5-0.8B's shape": self.random_model("Qwen3.5-0.8B"),
            "Granite 3.1 1B-A400M": argparse.Namespace(**vars(self.options) | {"model": MODEL_WITH_EXPERTS}),
        }
        for name, options in models.items():
            trl = run_trl(DENSE_LORA, options).warm()
            ours = run_cohort(DENSE_LORA, options).warm()
            row(name, *self.step_cells(ours, has_adapter=True), *beside(ours, trl))

    def decoding(self) -> None:
        model, batches = self.random_model(SMOLLM2_SHAPE).model, [1, 8, 32]
        programs = self.llama_programs()
        peers = [decoding.llama_rates(program, model, batches, self.doctor.threads) for program in programs]
        sizes = Sizes.of(json.loads(Path(model, "config.json").read_text()))
        row = table(" | ".join(["Sequences | Cohort, tokens a second | Share of the limit", *programs]))
        for count in batches:
            rate, weights = decoding.cohort_rate(self.cohort, model, count), sizes.body + sizes.head
            least = max(2 * weights / self.doctor.bandwidth, 2 * weights * count / self.doctor.peak)
            share = f"{least * rate / count:.0%}"
            row(str(count), f"{rate:.0f}", share, *(f"{peer[count]:.0f}" for peer in peers))

    def quantized(self) -> None:
        model = self.random_model("SmolLM2-1.7B").model
        row = table("One sequence of SmolLM2-1.7B's shape | Tokens a second")
        for name, more in {"bf16": [], "NF4": ["quantize=nf4"]}.items():
            row(f"Cohort, {name}", f"{decoding.cohort_rate(self.cohort, model, 1, *more):.1f}")
        for program in self.llama_programs():
            row(
                f"{program}, Q4_0",
                f"{decoding.llama_rates(program, model, [1], self.doctor.threads, ['Q4_0'])[1]:.1f}",
            )

    def llama_programs(self) -> list[str]:
        return [
            shutil.which(name) or sys.exit(f"{name} is missing: pass --llama") for name in self.options.llama
        ]

    def waited(self) -> None:
        row = table(f"Seed | Steps to {GOAL:.0%} | Seconds | TRL's steps | TRL's seconds | Times shorter")
        for seed in range(3):
            ours = cohort_to_goal(self.options, seed)
            trl = trl_to_goal(seed)
            cells = [cell for wait in (ours, trl) for cell in (str(wait.steps), f"{wait.seconds:.1f}")]
            row(str(seed), *cells, f"{trl.seconds / ours.seconds:.1f}")

    def launch(self) -> None:
        row, tries = table("From launch to the first token | Seconds"), range(decoding.TRIES)
        row(
            "`generate`",
            f"{min(decoding.generate(self.cohort, self.options.model, 1, 1)[0] for _ in tries):.2f}",
        )
        million = argparse.Namespace(**vars(self.options) | {"gsm8k": self.write_million_rows()})
        launches = {
            "quickstart": (QUICKSTART, self.options),
            "gsm8k": (GSM8K, self.options),
            "a million rows": (GSM8K, million),
        }
        for name, (workload, options) in launches.items():
            briefest = replace(workload, prompts=1, max_tokens=1)
            runs = [run_cohort(briefest, options, "steps=1") for _ in tries]
            seconds = min(run.seconds_to_last_step - run.mean("update_seconds") for run in runs)
            row(f"`train`, {name}", f"{seconds:.2f}")

    def write_million_rows(self) -> str:
        """GSM8K's rows again and again, each with its number in front, so that no two are the same."""
        if not Path(self.options.gsm8k).is_file():
            sys.exit("a million rows are made from a file: pass --gsm8k")
        rows = read_lines(Path(self.options.gsm8k))
        path = self.scratch / "million.jsonl"
        with path.open("w") as file:
            for number, row in zip(range(10**6), cycle(rows)):
                print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
        return str(path)

    def growth(self) -> None:
        row = table(f"Shape | Prompts x group x tokens | TFLOP | {STEP_COLUMNS}")

        def show(shape: str, workload: Workload) -> None:
            run = run_cohort(workload, self.random_model(shape), "steps=2").warm()
            size = f"{workload.prompts} x {workload.group_size} x {workload.max_tokens}"
            row(shape, size, f"{sum(self.flops(run)) / 1e12:.2f}", *self.step_cells(run))

        base = replace(DENSE, prompts=1, max_tokens=32)
        for workload in [
            base,
            replace(base, prompts=10),
            replace(base, group_size=80),
            replace(base, max_tokens=320),
        ]:
            show(SMOLLM2_SHAPE, workload)
        for shape in [SMOLLM2_SHAPE, "Qwen2.5-0.5B"]:
            show(shape, replace(base, prompts=4))


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--llama", nargs="+", default=["llama-batched-bench"], help="builds of llama.cpp's benchmark"
    )
    parser.add_argument("--chart", type=Path, help="draw the workloads' times into this SVG file")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for part in options.only:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
