"""Prints an experiment as the Markdown of docs/results.md."""

from dataclasses import dataclass
from statistics import fmean, stdev

from measure import table

from .claims import Claim, Difference
from .laboratory import Experiment, Outcome
from .long_run import LongRun


@dataclass(frozen=True)
class Column:
    title: str
    digits: int


COLUMNS = {
    "accuracy": Column("Accuracy", 1),
    "pass_at_8": Column("pass@8", 1),
    "entropy": Column("Entropy", 3),
    "worst_fall": Column("Worst fall", 1),
    "gain": Column("Gain", 1),
    "seconds": Column("Seconds", 0),
    "clipped_share": Column("Clipped", 3),
    "reply_tokens": Column("Reply length", 1),
    "cpu_seconds": Column("CPU seconds", 0),
    "samples": Column("Samples", 0),
    "turns": Column("Turns", 1),
    "kl": Column("KL", 3),
    "staleness": Column("Staleness", 1),
    "no_signal_share": Column("No signal", 2),
    "grad_norm": Column("Gradient norm", 1),
}
ALWAYS_SHOWN = ["accuracy", "pass_at_8", "entropy", "worst_fall"]


def cell(outcome: Outcome, measure: str) -> str:
    values = outcome.values(measure)
    if None in values:
        return ""
    mean = f"{fmean(values):,.{COLUMNS[measure].digits}f}"
    return f"{mean} ± {stdev(values):.1f}" if measure == "accuracy" else mean


def print_arms(experiment: Experiment, outcomes: dict[str, Outcome]) -> None:
    measures = [*ALWAYS_SHOWN, *experiment.measures]
    row = table(" | ".join(["Arm", "Rate", *(COLUMNS[measure].title for measure in measures)]))
    for name, outcome in outcomes.items():
        row(name, f"{outcome.rate:.3g}", *(cell(outcome, measure) for measure in measures))


def wording(claim: Claim) -> str:
    if claim.margin:
        return f"*{claim.arm}* is within {claim.margin:g} of *{claim.other}*, or better"
    if claim.measure == "accuracy":
        return f"*{claim.arm}* beats *{claim.other}*"
    return f"{COLUMNS[claim.measure].title}: *{claim.arm}* is above *{claim.other}*"


def print_claims(experiment: Experiment, outcomes: dict[str, Outcome]) -> None:
    row = table("Claim | Difference | 95% interval | Verdict")
    for claim in experiment.claims:
        values = outcomes[claim.arm].values(claim.measure)
        others = outcomes[claim.other].values(claim.measure)
        difference = Difference.paired(values, others)
        signed = f"+.{COLUMNS[claim.measure].digits}f"
        interval = f"{difference.low:{signed}} to {difference.high:{signed}}"
        row(wording(claim), f"{difference.mean:{signed}}", interval, difference.verdict(claim.margin))


def print_experiment(experiment: Experiment, outcomes: dict[str, Outcome]) -> None:
    starts = [run.curve[0] for outcome in outcomes.values() for run in outcome.runs]
    print(f"\nAccuracy at the start: {fmean(starts):.1f}, from {min(starts):.1f} to {max(starts):.1f}")
    print_arms(experiment, outcomes)
    if experiment.claims:
        print_claims(experiment, outcomes)


def print_long_run(run: LongRun) -> None:
    """Each test is compared with the one before it, task by task."""
    print(f"\nIts steps took {run.seconds / 60:.0f} minutes.")
    row = table("After step | Accuracy | 95% interval | Change | 95% interval | Cut off | Failed episodes")
    earlier = None
    for test in run.tests:
        points = [100.0 * int(digit) for digit in test["correct"]]
        low, high = test["eval_accuracy_interval"]
        change = ["", ""]
        if earlier:
            difference = Difference.paired(points, earlier)
            change = [f"{difference.mean:+.1f}", f"{difference.low:+.1f} to {difference.high:+.1f}"]
        accuracy = [f"{fmean(points):.1f}", f"{100 * low:.1f} to {100 * high:.1f}"]
        cut_off = f"{100 * test['eval_truncated_share']:.1f}"
        row(str(test["step"]), *accuracy, *change, cut_off, str(test["eval_failed_episodes"]))
        earlier = points
