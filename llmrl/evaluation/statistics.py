"""Estimates and their 95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev, stdev

lazy from scipy import stats

type Estimate = tuple[float, float | None, float | None]  # a mean, and the ends of its interval if it has one


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate of the chance that one of k samples is correct (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_interval(values: Sequence[float]) -> Estimate:
    """Wilson's where all are 0 or 1, since it holds near either end, and otherwise Student's."""
    if not set(values) <= {0, 1}:
        return _students(values)
    low, high = stats.binomtest(round(sum(values)), len(values)).proportion_ci(method="wilson")
    return fmean(values), float(low), float(high)


def change_interval(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Of the mean rise from before to after. Where all are 0 or 1, it is that of Bonett and Price (2012)."""
    changes = [after - before for before, after in pairs]
    if not {*pair for pair in pairs} <= {0, 1}:
        return _students(changes)
    # One more gain and one more loss keep it wide enough where few prompts change, or all do.
    padded = [*changes, 1, -1]
    centre, radius = fmean(padded), float(stats.norm.ppf(0.975)) * pstdev(padded) / math.sqrt(len(padded))
    return fmean(changes), max(centre - radius, -1), min(centre + radius, 1)


def _students(values: Sequence[float]) -> Estimate:
    count, mean = len(values), fmean(values)
    # Values that agree but for rounding say nothing about how far others could differ.
    if math.isclose(min(values), max(values)):
        return mean, None, None
    radius = float(stats.t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count)
    return mean, mean - radius, mean + radius
