import numpy as np
import pytest

from llmrl import classic
from llmrl.classic import (
    MDP,
    MonteCarloConfig,
    MonteCarloControlConfig,
    NStepTDConfig,
    OffPolicyConfig,
    TDConfig,
    TDControlConfig,
    TDLambdaConfig,
    make_env,
)
from llmrl.classic.environments import DEFAULT_STEP_LIMIT
from llmrl.errors import RunError, UsageError

PREDICTORS = [
    (classic.monte_carlo_prediction, MonteCarloConfig, {"visits": "first"}),
    (classic.monte_carlo_prediction, MonteCarloConfig, {"visits": "every"}),
    (classic.td_zero, TDConfig, {}),
    (classic.n_step_td, NStepTDConfig, {"step_size": 0.03}),
    (classic.td_lambda, TDLambdaConfig, {"step_size": 0.03}),
]
CONTROLLERS = [
    (classic.monte_carlo_control, MonteCarloControlConfig),
    (classic.off_policy_control, OffPolicyConfig),
    (classic.sarsa, TDControlConfig),
    (classic.q_learning, TDControlConfig),
]


def chain(length):
    """One action, which moves right and pays 1."""
    states = np.eye(length + 1)
    transitions = np.roll(states, 1, axis=1)[:, None]
    return MDP.from_arrays(transitions, np.ones((length + 1, 1)), terminal=[length], start=states[0])


def test_discounted_returns():
    assert classic.discounted_returns([0, 0, 1], 0.5).tolist() == [0.25, 0.5, 1]
    assert classic.discounted_returns([1, 2], 0.5, final_value=8).tolist() == [4, 6]


@pytest.mark.parametrize(("learn", "config", "settings"), PREDICTORS)
@pytest.mark.long
def test_random_walk(learn, config, settings):
    values = learn(classic.random_walk(), config(gamma=1, episodes=2000, **settings)).values
    np.testing.assert_allclose(values[1:6], np.arange(1, 6) / 6, atol=0.04)


@pytest.mark.parametrize(("visits", "expected"), [("first", 4.0951), ("every", (4.0951 + 3.439 + 2.71 + 1.9 + 1) / 5)])
def test_which_visits_count(endless_reward, visits, expected):
    config = MonteCarloConfig(gamma=0.9, episodes=1, visits=visits)
    assert classic.monte_carlo_prediction(endless_reward, config).values == pytest.approx([expected])


def test_one_episode_of_each_td_rule_by_hand():
    settings = {"gamma": 0.5, "episodes": 1, "step_size": 1.0}
    assert classic.td_zero(chain(3), TDConfig(**settings)).values.tolist() == [1, 1, 1, 0]
    assert classic.n_step_td(chain(3), NStepTDConfig(n_steps=2, **settings)).values.tolist() == [1.5, 1.5, 1, 0]
    assert classic.td_lambda(chain(3), TDLambdaConfig(lam=0.5, **settings)).values.tolist() == [1.3125, 1.25, 1, 0]


def test_td_zero_is_the_limit_of_the_other_two(small_mdp):
    expected = classic.td_zero(small_mdp, TDConfig(episodes=50)).values
    np.testing.assert_allclose(classic.n_step_td(small_mdp, NStepTDConfig(episodes=50, n_steps=1)).values, expected)
    np.testing.assert_allclose(classic.td_lambda(small_mdp, TDLambdaConfig(episodes=50, lam=0)).values, expected)


@pytest.mark.parametrize("sampling", ["ordinary", "weighted"])
@pytest.mark.long
def test_importance_sampling_finds_the_target_policys_values(sampling):
    walk, target, behaviour = classic.random_walk(3), np.tile([0.3, 0.7], (5, 1)), np.full((5, 2), 0.5)
    config = OffPolicyConfig(gamma=0.9, episodes=3000, sampling=sampling)
    values = classic.off_policy_prediction(walk, config, policy=target, behaviour=behaviour).values
    np.testing.assert_allclose(values, classic.exact_values(walk, target, 0.9), atol=0.05)


def test_only_ordinary_sampling_scales_the_returns():
    def estimate(sampling):
        config = OffPolicyConfig(episodes=11, sampling=sampling, epsilon=1)
        return classic.off_policy_prediction(classic.random_walk(1), config, policy=[1, 1, 1])

    assert estimate("weighted").values[1] == 1
    ordinary = estimate("ordinary")
    assert ordinary.values[1] == pytest.approx(2 * np.mean(ordinary.history.returns))


def test_the_behaviour_policy_must_cover_the_target():
    with pytest.raises(UsageError, match="never does"):
        classic.off_policy_prediction(classic.random_walk(1), policy=[1, 1, 1], behaviour=[0, 0, 0])


@pytest.mark.parametrize(("learn", "config"), CONTROLLERS)
@pytest.mark.long
def test_control_finds_the_optimal_policy(learn, config):
    walk = classic.random_walk()
    policy = learn(walk, config(gamma=0.9, episodes=500)).policy
    assert policy.probabilities[1:6, 1].tolist() == [1] * 5


@pytest.mark.parametrize("sampling", ["ordinary", "weighted"])
@pytest.mark.long
def test_off_policy_control_learns_the_greedy_policys_values(sampling):
    # Two steps. The random behaviour earns 2 from the second on average, and the greedy policy 4.
    transitions = np.eye(3)[[[1, 1], [2, 2], [2, 2]]]
    mdp = MDP.from_arrays(transitions, [[0, 1], [4, 0], [0, 0]], terminal=[2], start=[1, 0, 0])
    config = OffPolicyConfig(gamma=0.5, episodes=2000, epsilon=1, sampling=sampling)
    np.testing.assert_allclose(classic.off_policy_control(mdp, config).action_values[0], [2, 3], atol=0.2)


@pytest.mark.long
def test_on_the_cliff_q_learning_is_shortest_and_sarsa_is_safer():
    config = TDControlConfig(gamma=1, episodes=600, step_size=0.5, exploration_fraction=0)
    bold, safe = classic.q_learning("CliffWalking-v1", config), classic.sarsa("CliffWalking-v1", config)
    assert classic.evaluate(bold.policy, "CliffWalking-v1", 1) == [-13]
    assert classic.evaluate(safe.policy, "CliffWalking-v1", 1)[0] in (-15, -17)
    assert np.mean(safe.history.returns) > np.mean(bold.history.returns) + 5


@pytest.mark.parametrize(
    ("learn", "config"),
    [
        (classic.monte_carlo_prediction, MonteCarloConfig(gamma=0.9, episodes=300, min_step_size=0.2)),
        (classic.monte_carlo_control, MonteCarloControlConfig(gamma=0.9, episodes=300, min_step_size=0.2)),
        (classic.td_zero, TDConfig(gamma=0.9, episodes=300)),
        (classic.n_step_td, NStepTDConfig(gamma=0.9, episodes=300)),
        (classic.td_lambda, TDLambdaConfig(gamma=0.9, episodes=300)),
        (classic.sarsa, TDControlConfig(gamma=0.9, episodes=300, step_size=0.5, epsilon=1)),
        (classic.q_learning, TDControlConfig(gamma=0.9, episodes=300)),
    ],
)
def test_a_time_limit_bootstraps(endless_reward, learn, config):
    assert learn(endless_reward, config).values == pytest.approx([10], abs=0.05)


@pytest.mark.parametrize("learn", [classic.off_policy_prediction, classic.off_policy_control])
def test_importance_sampling_bootstraps_too(endless_reward, learn):
    # These never forget their first returns, so they near 10 slowly. Without bootstrapping 4.1 is the most.
    early, late = (learn(endless_reward, OffPolicyConfig(gamma=0.9, episodes=n)).values[0] for n in (100, 1000))
    assert 4.1 < early < late < 10


def test_a_time_limit_cuts_the_trace():
    env = make_env(chain(3), max_episode_steps=2)
    values = classic.td_lambda(env, TDLambdaConfig(gamma=0.5, lam=1, episodes=2, step_size=0.5, anneal=False)).values
    # Two half steps towards the returns 1.5 and 1. A trace that outlived the first episode would add to them.
    assert values.tolist() == [1.125, 0.75, 0, 0]


def test_episodes_are_capped_where_the_environment_has_no_limit():
    history = classic.td_zero("CliffWalking-v1", TDConfig(episodes=2), policy=np.zeros(48)).history
    assert history.steps == [DEFAULT_STEP_LIMIT, 2 * DEFAULT_STEP_LIMIT]


@pytest.mark.parametrize(("learn", "config"), [CONTROLLERS[0], *CONTROLLERS[2:]])
def test_ties_break_at_random(learn, config):
    env = make_env("CliffWalking-v1", max_episode_steps=1)
    settings = config(episodes=1, epsilon=0, exploration_fraction=0)
    assert {learn(env, settings, seed).action_values[36].argmin() for seed in range(30)} == {0, 1, 2, 3}


@pytest.mark.parametrize(("learn", "config"), [*CONTROLLERS, *(entry[:2] for entry in PREDICTORS[1:])])
def test_the_seed_decides_the_run(small_mdp, learn, config):
    first, again, other = (learn(small_mdp, config(episodes=20), seed) for seed in (1, 1, 2))
    assert first.history == again.history != other.history
    assert first.values.tolist() == again.values.tolist()


def test_tuple_observations():
    result = classic.monte_carlo_control("Blackjack-v1", MonteCarloControlConfig(episodes=3000))
    stick = 0
    assert [result.policy.act((total, 10, 0)) for total in (20, 21)] == [stick, stick]
    assert result.values[result.policy.spaces.state((20, 10, 0))] > 0.1


def test_undiscounted_values_that_grow_for_ever(endless_reward):
    with pytest.raises(RunError, match="cannot converge"):
        classic.td_zero(endless_reward, TDConfig(gamma=1, episodes=5))
