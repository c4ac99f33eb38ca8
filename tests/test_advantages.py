import math
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llmrl.advantages import gae, group_relative, leave_one_out, length_adaptive_lambda, returns_to_go, whiten

numbers = st.floats(-5, 5, allow_subnormal=False)
unit = st.floats(0, 1)
episodes = st.lists(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=12), min_size=1, max_size=4)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def flat_gae(steps_by_episode, gamma, lam):
    rewards, values = double([step for steps in steps_by_episode for step in steps]).T
    ends = torch.tensor([n == len(steps) - 1 for steps in steps_by_episode for n in range(len(steps))])
    return gae(rewards, values, values.roll(-1) * ~ends, ends, gamma, lam), rewards, values, ends


def n_step_advantage(steps, start, n, gamma):
    bootstrap = steps[start + n][1] if start + n < len(steps) else 0
    return sum(gamma**k * steps[start + k][0] for k in range(n)) + gamma**n * bootstrap - steps[start][1]


@given(episodes, unit, unit)
def test_gae_is_the_weighted_mean_of_n_step_advantages(steps_by_episode, gamma, lam):
    expected = []
    for steps in steps_by_episode:
        for start in range(len(steps)):
            rest = len(steps) - start
            partial = sum((1 - lam) * lam ** (n - 1) * n_step_advantage(steps, start, n, gamma) for n in range(1, rest))
            expected.append(partial + lam ** (rest - 1) * n_step_advantage(steps, start, rest, gamma))
    assert flat_gae(steps_by_episode, gamma, lam)[0].tolist() == pytest.approx(expected, abs=1e-9)


@given(episodes, unit)
def test_lambda_0_is_the_td_error_and_1_the_return_minus_the_value(steps_by_episode, gamma):
    advantages, rewards, values, ends = flat_gae(steps_by_episode, gamma, 1.0)
    assert torch.allclose(advantages, returns_to_go(rewards, ends, gamma) - values)
    errors = [n_step_advantage(steps, n, 1, gamma) for steps in steps_by_episode for n in range(len(steps))]
    assert flat_gae(steps_by_episode, gamma, 0.0)[0].tolist() == pytest.approx(errors, abs=1e-9)


def test_returns_of_a_final_reward():
    assert returns_to_go(double([0, 0, 1]), torch.tensor([False, False, True]), 0.5).tolist() == [0.25, 0.5, 1]


def test_adaptive_lambda_is_clamped_for_short_replies():
    assert length_adaptive_lambda(double([1, 20, 40, 400])).tolist() == pytest.approx([0, 0, 0.5, 0.95])


@given(st.lists(st.lists(st.integers(-3, 3) | st.just(math.nan), min_size=4, max_size=4), min_size=1, max_size=3))
def test_group_estimators_match_loops_and_ignore_unscored_rows(groups):
    def scored(rewards):
        return [reward for reward in rewards if not math.isnan(reward)]

    def expect(formula):
        own = [(reward, scored(group)) for group in groups for reward in group]
        return pytest.approx([0 if math.isnan(r) or len(set(g)) < 2 else formula(r, g) for r, g in own], abs=1e-9)

    everything, rewards = scored(reward for group in groups for reward in group), double(groups)
    assert group_relative(rewards).flatten().tolist() == expect(lambda r, g: (r - fmean(g)) / (stdev(g) + 1e-4))
    assert group_relative(rewards, "none").flatten().tolist() == expect(lambda r, g: r - fmean(g))
    by_batch = expect(lambda r, g: (r - fmean(g)) / (stdev(everything) + 1e-4))
    assert group_relative(rewards, "batch").flatten().tolist() == by_batch
    assert leave_one_out(rewards).flatten().tolist() == expect(lambda r, g: r - (sum(g) - r) / (len(g) - 1))


@pytest.mark.parametrize("estimator", [group_relative, leave_one_out, whiten])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_give_exactly_zero(estimator, dtype):
    assert not estimator(torch.full((1, 7), 0.1, dtype=dtype)).any()


def test_whitening():
    assert whiten(double([0, 1, 10, 11])).tolist() == pytest.approx([x / 25.25**0.5 for x in (-5.5, -4.5, 4.5, 5.5)])
    assert whiten(double([3])).tolist() == [0]
