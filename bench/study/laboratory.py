"""Runs an experiment on the tiny model: first the search for each method's learning rate, then its arms."""

from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, product
from math import log
from statistics import fmean

from .claims import Claim
from .measures import Measures, train_and_measure
from .store import Store
from .training import Settings, Training

SEEDS = range(10)
TUNING_SEEDS = range(100, 102)
# Two seeds cannot tell apart rates that end within so many points, so more seeds decide between them.
CLOSE = 2
DECIDING_SEEDS = range(100, 106)
RECIPES_RATE = 1e-4
RATES = [RECIPES_RATE * 2.0**doublings for doublings in range(-6, 7)]
FIRST_RATES = [RECIPES_RATE, 2 * RECIPES_RATE]


@dataclass(frozen=True)
class Arm:
    # The learning rate is chosen on this run, so arms with the same method share their rate.
    method: Training
    changes: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment:
    arms: dict[str, Arm]
    claims: Sequence[Claim] = ()
    # Measures to show beside those of every experiment.
    measures: Sequence[str] = ()
    seeds: range = SEEDS
    # If not, the rate nearer to the recipe's wins a close call, which halves the cost of the search.
    has_deciding_seeds: bool = True


def worst_fall(run: Measures) -> float:
    """The most that a test lies below an earlier one."""
    return max(best - now for best, now in zip(accumulate(run.curve, max), run.curve, strict=True))


def gain(run: Measures) -> float:
    return run.accuracy - run.curve[0]


DERIVED = {"worst_fall": worst_fall, "gain": gain}


@dataclass(frozen=True)
class Outcome:
    """Of an arm."""

    rate: float
    # One for each seed.
    runs: list[Measures]

    def values(self, measure: str) -> list[float]:
        return [DERIVED[measure](run) if measure in DERIVED else getattr(run, measure) for run in self.runs]


def untried_neighbours(rate: float, tried: Container[float]) -> list[float]:
    at = RATES.index(rate)
    return [neighbour for neighbour in RATES[max(at - 1, 0) : at + 2] if neighbour not in tried]


def best_rate(accuracy: dict[float, float]) -> float:
    """The lowest, if several are equally good."""
    return max(sorted(accuracy), key=accuracy.__getitem__)


class Laboratory:
    def __init__(self, store: Store, jobs: int) -> None:
        self.store = store
        self.pool = ThreadPoolExecutor(jobs)

    def result(self, training: Training, seed: int) -> Measures:
        return Measures(**self.store.recall_or_measure(train_and_measure, training, seed))

    def results(self, trainings: list[Training], seeds: range) -> list[list[Measures]]:
        """A list for each training. They run seed by seed, so that a machine's drift treats all alike."""
        runs = list(self.pool.map(lambda job: self.result(job[1], job[0]), product(seeds, trainings)))
        return [runs[at :: len(trainings)] for at in range(len(trainings))]

    def accuracy_at(self, method: Training, rates: list[float], seeds: range) -> dict[float, float]:
        tried = self.results([method | {"optimizer.lr": rate} for rate in rates], seeds)
        return {rate: fmean(run.accuracy for run in runs) for rate, runs in zip(rates, tried, strict=True)}

    def better_rate(self, method: Training, pair: list[float], has_deciding_seeds: bool) -> float:
        accuracy = self.accuracy_at(method, pair, TUNING_SEEDS)
        if max(accuracy.values()) - min(accuracy.values()) >= CLOSE:
            return best_rate(accuracy)
        if has_deciding_seeds:
            return best_rate(self.accuracy_at(method, pair, DECIDING_SEEDS))
        return min(pair, key=lambda rate: abs(log(rate / RECIPES_RATE)))

    def tuned_rate(self, method: Training, has_deciding_seeds: bool) -> float:
        """The search ends at a rate whose neighbours have both been tried."""
        accuracy = self.accuracy_at(method, FIRST_RATES, TUNING_SEEDS)
        while rates := untried_neighbours(best_rate(accuracy), accuracy):
            accuracy |= self.accuracy_at(method, rates, TUNING_SEEDS)
        best_two = sorted(accuracy, key=accuracy.__getitem__)[-2:]
        chosen = self.better_rate(method, best_two, has_deciding_seeds)

        # The runner-up can win a close call, and it may be the lowest or the highest rate so far.
        tried = set(accuracy)
        while rates := untried_neighbours(chosen, tried):
            tried.add(rates[0])
            chosen = self.better_rate(method, [chosen, rates[0]], has_deciding_seeds)
        return chosen

    def run(self, experiment: Experiment) -> dict[str, Outcome]:
        rates = {
            name: self.tuned_rate(arm.method, experiment.has_deciding_seeds)
            for name, arm in experiment.arms.items()
        }
        trainings = [
            arm.method | arm.changes | {"optimizer.lr": rates[name]} for name, arm in experiment.arms.items()
        ]
        runs = self.results(trainings, experiment.seeds)
        return {name: Outcome(rates[name], of_arm) for name, of_arm in zip(rates, runs, strict=True)}
