"""Estimates and their 95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

lazy from scipy import stats


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate of the chance that one of k samples is correct (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_interval(values: Sequence[float], *, proportion: bool = False) -> tuple[float, float | None, float | None]:
    """The mean and its interval: Wilson's for a proportion, which holds near 0 and 1, and otherwise Student's."""
    count, mean = len(values), fmean(values)
    if proportion:
        low, high = stats.binomtest(round(sum(values)), count).proportion_ci(method="wilson")
        return mean, float(low), float(high)
    if count < 2:
        return mean, None, None
    radius = float(stats.t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count)
    return mean, mean - radius, mean + radius
