"""A claim compares two arms, seed by seed. Its verdict follows from the interval of the difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy import stats

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Claim:
    """That `arm` has a higher `measure` than `other`, or with a margin, that it is at most so much lower."""

    arm: str
    other: str
    measure: str = "accuracy"
    margin: float = 0


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float

    @staticmethod
    def paired(values: Sequence[float], others: Sequence[float]) -> "Difference":
        """With Student's interval."""
        interval = stats.ttest_rel(values, others).confidence_interval(CONFIDENCE)
        return Difference(fmean(values) - fmean(others), float(interval.low), float(interval.high))

    def verdict(self, margin: float) -> str:
        if self.low > -margin:
            return "seen"
        return "contradicted" if self.high < -margin else "not resolved"
