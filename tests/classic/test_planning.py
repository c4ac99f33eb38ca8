import tracemalloc
from itertools import product

import numpy as np
import pytest
from scipy import sparse

from llmrl import classic
from llmrl.classic import MDP, PlanningConfig, PolicyIterationConfig, exact_values, make_env
from llmrl.errors import RunError, UsageError

PLANNERS = {
    "value iteration": lambda env, **kw: classic.value_iteration(env, PlanningConfig(**kw)),
    "policy iteration": lambda env, **kw: classic.policy_iteration(env, PolicyIterationConfig(**kw)),
    "exact policy iteration": lambda env, **kw: classic.policy_iteration(
        env, PolicyIterationConfig(evaluation_sweeps=None, **kw)
    ),
}
planners = pytest.mark.parametrize("plan", PLANNERS.values(), ids=PLANNERS)


def deterministic(next_states, rewards, **options):
    return MDP.from_arrays(np.eye(len(next_states))[next_states], rewards, **options)


@planners
@pytest.mark.parametrize(
    ("name", "gamma", "expected"),
    [
        ("FrozenLake-v1", 0.99, 0.542026),
        ("FrozenLake8x8-v1", 0.99, 0.414640),
        ("Taxi-v4", 0.99, 6.327464),
        ("CliffWalking-v1", 1, -13),
    ],
)
def test_optimal_start_values(plan, name, gamma, expected):
    mdp, result = MDP.from_env(make_env(name)), plan(name, gamma=gamma)
    assert mdp.start @ result.values == pytest.approx(expected, abs=5e-7)
    np.testing.assert_allclose(exact_values(mdp, result.policy, gamma), result.values, atol=1e-7)
    np.testing.assert_allclose(result.action_values.max(-1), result.values, atol=1e-7)


@planners
def test_planners_match_the_best_of_all_policies(plan, small_mdp):
    best = np.max([exact_values(small_mdp, actions, 0.9) for actions in product(range(2), repeat=4)], axis=0)
    np.testing.assert_allclose(plan(small_mdp, gamma=0.9).values, best, atol=1e-7)


def test_gridworld_under_the_random_policy():
    expected = [0, -14, -20, -22, -14, -18, -20, -20, -20, -20, -18, -14, -22, -20, -14, 0]
    result = classic.policy_evaluation(classic.gridworld(), PlanningConfig(gamma=1))
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    np.testing.assert_allclose(exact_values(classic.gridworld(), None, 1), expected, atol=1e-9)
    down = 2
    assert result.action_values[[11, 7], down] == pytest.approx([-1, -15])


@pytest.mark.parametrize("make", [str, lambda name: classic.gridworld(), make_env, lambda name: classic.gridworld])
def test_the_defaults_give_the_books_gridworld(make):
    env = make("gridworld")
    assert classic.policy_evaluation(env).values[:4] == pytest.approx([0, -14, -20, -22])
    assert classic.policy_evaluation(env, PlanningConfig(tolerance=1e-12)).values[1] == pytest.approx(-14)
    assert classic.policy_evaluation(env, PlanningConfig(gamma=0.99)).values[1] == pytest.approx(-11.9, abs=0.05)
    for plan in classic.value_iteration, classic.policy_iteration:
        assert plan(env).values[:4].tolist() == [0, -1, -2, -3]


def test_other_tasks_default_to_their_own_discount():
    assert classic.policy_evaluation("random-walk").values[1:6] == pytest.approx(np.arange(1, 6) / 6)
    assert classic.value_iteration("random-walk").values[4] == pytest.approx(0.99)
    assert classic.value_iteration("FrozenLake-v1").values[0] == pytest.approx(0.542026, abs=1e-6)
    default, one = (classic.td_zero("Blackjack-v1", classic.TDConfig(episodes=200, gamma=each)) for each in (None, 1))
    assert default.values.tolist() == one.values.tolist()


def test_a_sparse_mdp_of_100_000_states():
    states, rng = 100_000, np.random.default_rng(0)
    tracemalloc.start()
    cells = np.arange(states * 2).repeat(3), rng.integers(states, size=states * 6)
    transitions = sparse.csr_array((rng.dirichlet(np.ones(3), states * 2).ravel(), cells), (states * 2, states))
    rewards = rng.normal(size=(states, 2))
    mdp = MDP.from_arrays(transitions, rewards)
    solutions = [PLANNERS[name](mdp, gamma=0.9).values for name in ("value iteration", "policy iteration")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    for values in solutions:
        np.testing.assert_allclose((rewards + 0.9 * (transitions @ values).reshape(-1, 2)).max(-1), values, atol=1e-7)
    with pytest.raises(UsageError, match="use sweeps"):
        exact_values(mdp, None, 0.9)


@planners
def test_free_detours_do_not_trap_the_policy_at_gamma_1(plan):
    env = make_env("FrozenLake-v1", is_slippery=False)
    assert classic.evaluate(plan(env, gamma=1).policy, env, episodes=1) == [1]


@planners
def test_a_free_loop_beats_a_costly_way_out_at_gamma_1(plan):
    # States 0 and 1 can pass the turn to each other for ever. State 2's free move leads to a state that has none.
    mdp = deterministic([[4, 1], [4, 0], [3, 4], [4, 4], [4, 4]], [[-2, 0], [-2, 0], [0, -1], [-3, -3], [0, 0]])
    result = plan(mdp, gamma=1)
    assert result.values == pytest.approx([0, 0, -1, -3, 0])
    assert exact_values(mdp, result.policy, 1) == pytest.approx(result.values)
    assert plan(deterministic([[0, 0]], [[-1, 0]]), gamma=1).policy.act(0) == 1


@planners
def test_an_absorbing_state_need_not_be_marked_terminal(plan):
    mdp = deterministic([[0, 1], [0, 2], [2, 2]], [[-1, -1], [-1, -1], [0, 0]])
    assert plan(mdp, gamma=1).values == pytest.approx([-2, -1, 0])


@planners
@pytest.mark.parametrize(
    "mdp",
    [
        deterministic([[0]], [[-1]]),
        deterministic([[0, 1], [1, 1]], [[1, 5], [0, 0]], terminal=[1]),
        deterministic([[1, 2], [0, 2], [2, 2]], [[3, 0], [-1, 0], [0, 0]], terminal=[2]),
    ],
    ids=["no way out", "paid to stay", "paid to circle"],
)
def test_values_that_cannot_converge(plan, mdp):
    with pytest.raises(UsageError, match="cannot converge"):
        plan(mdp, gamma=1, max_iterations=100)


def test_a_value_that_no_policy_earns_is_not_returned():
    # Waiting is free, and leaving pays 1 and then costs 2. Any finite horizon can take the 1 at its last step.
    mdp = deterministic([[0, 1], [2, 2], [2, 2]], [[0, 1], [-2, -2], [0, 0]], terminal=[2])
    with pytest.raises(UsageError, match="undetermined"):
        classic.value_iteration(mdp, PlanningConfig(gamma=1))


def test_a_policy_that_never_terminates():
    cliff, always_up = MDP.from_env(make_env("CliffWalking-v1")), np.zeros(48, dtype=int)
    with pytest.raises(UsageError, match="never ends"):
        exact_values(cliff, always_up, 1)
    with pytest.raises(UsageError, match="never ends"):
        classic.policy_evaluation(cliff, PlanningConfig(gamma=1), policy=always_up)


def test_the_iteration_limit_is_an_error():
    with pytest.raises(RunError, match="did not converge in 3 iterations"):
        classic.value_iteration("FrozenLake-v1", PlanningConfig(max_iterations=3))


def test_sampling_an_mdp_agrees_with_solving_it(small_mdp):
    result = classic.policy_evaluation(small_mdp, PlanningConfig(gamma=1))
    returns = classic.evaluate(result.policy, small_mdp, episodes=3000, sample=True)
    assert returns.mean() == pytest.approx(small_mdp.start @ result.values, abs=4 * returns.std() / 3000**0.5)


@pytest.mark.parametrize("terminal", [[3], [False, False, False, True], [0, 0, 0, 1], np.eye(4)[3]])
def test_a_mask_of_zeros_and_ones_is_not_read_as_indices(terminal):
    mdp = deterministic([[1], [2], [3], [3]], np.ones((4, 1)), terminal=terminal)
    assert exact_values(mdp, None, 0.5) == pytest.approx([1.75, 1.5, 1, 0])


def test_rewards_may_depend_on_the_next_state():
    transitions, rewards = np.zeros((3, 1, 3)), np.zeros((3, 1, 3))
    transitions[0, 0, 1:], rewards[0, 0, 1:] = [0.25, 0.75], [8, -4]
    mdp = MDP.from_arrays(transitions, rewards, terminal=[False, True, True])
    result = classic.value_iteration(mdp)
    assert result.values == pytest.approx([-1, 0, 0])
    assert set(classic.evaluate(result.policy, mdp)) == {8, -4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": [[[0.5, 0.5]], [[0.5, 0.4]]]}, "state 1, action 0 sum to 0.9"),
        ({"transitions": [[[1.5, -0.5]], [[0, 1]]]}, "non-negative"),
        ({"transitions": [[[np.nan, 1]], [[0, 1]]]}, "sum to nan"),
        ({"transitions": np.ones((1, 2, 2)) / 2}, "transitions must be"),
        ({"rewards": [[np.inf], [0]]}, "finite"),
        ({"start": [0.5, 0.4]}, "start probabilities"),
        ({"start": [1]}, "each of 2 states"),
        ({"terminal": [2]}, "terminal must be"),
        ({"terminal": [0, 1]}, "every state"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(UsageError, match=message):
        MDP.from_arrays(**{"transitions": np.ones((2, 1, 2)) / 2, "rewards": np.zeros((2, 1)), **change})


@pytest.mark.parametrize("policy", [np.full((4, 2), 0.4), np.full((3, 2), 0.5), [0, 1, 2, 0]])
def test_bad_policies(small_mdp, policy):
    with pytest.raises(UsageError, match="policy"):
        exact_values(small_mdp, policy, 0.9)


@planners
def test_a_fickle_passenger_is_refused_since_the_table_leaves_it_out(plan):
    with pytest.raises(UsageError, match="fickle_passenger"):
        plan(make_env("Taxi-v4", fickle_passenger=True))


def test_prediction_has_no_exact_values_for_a_fickle_passenger():
    history = classic.td_zero(make_env("Taxi-v4", fickle_passenger=True), classic.TDConfig(episodes=2)).history
    assert (len(history.value_errors), len(history.value_changes)) == (0, 2)
