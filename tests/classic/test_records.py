"""What a run records about its learning, and the files that show it."""

import csv

import gymnasium as gym
import numpy as np
import pytest
import torch

from llmrl import classic
from llmrl.classic.neural.networks import CategoricalPolicy
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Collector
from llmrl.classic.neural.surrogate import improve_policy
from llmrl.classic.run_folder import write_run

PREDICTORS = [
    (classic.monte_carlo_prediction, classic.MonteCarloConfig),
    (classic.off_policy_prediction, classic.OffPolicyConfig),
    (classic.td_zero, classic.TDConfig),
    (classic.n_step_td, classic.NStepTDConfig),
    (classic.td_lambda, classic.TDLambdaConfig),
]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(("learn", "config"), PREDICTORS)
def test_prediction_records_the_error_from_the_books_values(learn, config):
    result = learn("random-walk", config(episodes=200))
    errors = result.history.value_errors
    assert len(errors) == 200
    assert errors[-1] == pytest.approx(np.sqrt(np.mean((result.values[1:6] - np.arange(1, 6) / 6) ** 2)))
    assert errors[-1] < errors[0] / 2


def test_states_that_the_policy_never_reaches_are_not_counted_as_errors():
    result = classic.monte_carlo_prediction("random-walk", classic.MonteCarloConfig(episodes=1), policy=[1] * 7)
    assert result.history.value_errors == [pytest.approx(0)]


@pytest.mark.parametrize(
    "env", ["Blackjack-v1", gym.wrappers.TransformReward(classic.make_env("gridworld"), lambda reward: 2 * reward)]
)
def test_without_a_true_model_the_curve_is_the_change_in_the_values(env):
    result = classic.td_zero(env, classic.TDConfig(episodes=1))
    assert result.history.value_errors == []
    assert result.history.value_changes == [np.abs(result.values).max()]
    assert "change" in classic.plot_learning_curve(result.history).axes[0].get_ylabel()


def test_a_predictions_curve_and_file_show_the_error(tmp_path):
    result = classic.td_zero("random-walk", classic.TDConfig(episodes=5))
    write_run(tmp_path, result, classic.make_env("random-walk"), "")
    [line] = classic.plot_learning_curve(result.history).axes[0].lines
    written = [float(row["value_error"]) for row in rows(tmp_path / "history.csv")]
    assert list(line.get_ydata()) == written == result.history.value_errors


def test_blackjacks_values_are_listed_by_name_and_drawn(tmp_path):
    env = classic.make_env("Blackjack-v1")
    result = classic.monte_carlo_control(env, classic.MonteCarloControlConfig(episodes=1000))
    write_run(tmp_path, result, env, "")
    names = "player_sum", "dealer_card", "usable_ace"
    table = {tuple(int(row[name]) for name in names): float(row["value"]) for row in rows(tmp_path / "values.csv")}
    assert table == {hand: result.value_of(hand) for hand in np.ndindex(32, 11, 2)}
    assert (tmp_path / "values.png").exists()
    for usable_ace, axes in enumerate(classic.plot_values(result, env).axes[:2]):
        drawn = [[table[total, card, usable_ace] for card in range(1, 11)] for total in range(12, 22)]
        assert axes.images[0].get_array().tolist() == drawn


def test_other_states_have_names_too():
    taxi = gym.make("Taxi-v4")
    assert [part[123] for part in classic.state_parts(taxi).values()] == list(taxi.unwrapped.decode(123))
    assert {name: part[14] for name, part in classic.state_parts("CliffWalking-v1").items()} == {"row": 1, "column": 2}
    assert classic.state_parts("random-walk") == {}


def test_the_metrics_of_an_update_equal_their_definitions():
    rng, config = np.random.default_rng(0), classic.PPOConfig(epochs=30, num_minibatches=1)
    collector = Collector(classic.random_walk(1), 1, rng, classic.History())
    policy = CategoricalPolicy.initial(collector.spaces, config, rng)
    batch = collector.steps(policy.choose, 1000)
    old = policy(batch.observations[0]).softmax(-1).detach()
    # Only the better action has an advantage, so only it can be clipped.
    metrics = improve_policy(policy, Optimizer(policy, 0.001, config), batch, batch.rewards, config, rng)
    new = policy(batch.observations[0]).softmax(-1).detach()
    assert metrics["kl"] == pytest.approx((old * (old / new).log()).sum().item(), rel=0.1)
    assert metrics["clip_fraction"] == pytest.approx(batch.actions.float().mean().item())
    assert metrics["entropy"] == pytest.approx(torch.special.entr(old).sum().item())


def test_tied_groups_are_recorded_and_move_nothing(endless_reward):
    updates = classic.grpo(endless_reward, classic.GRPOConfig(total_steps=160)).history.updates
    assert [(update["step"], update["kl"]) for update in updates] == [(80, 0), (160, 0)]


@pytest.mark.parametrize(
    ("learn", "config", "metrics"),
    [
        (classic.ppo, classic.PPOConfig(total_steps=1, rollout_steps=2), "kl clip_fraction entropy value_loss"),
        (classic.grpo, classic.GRPOConfig(total_steps=1), "kl clip_fraction entropy"),
        (classic.actor_critic, classic.ActorCriticConfig(total_steps=1), "entropy value_loss"),
        (classic.reinforce, classic.ReinforceConfig(total_steps=1), "entropy"),
        (classic.dqn, classic.DQNConfig(total_steps=1, learning_starts=0, gradient_steps=1), "value_loss"),
    ],
)
def test_every_neural_method_records_its_updates(learn, config, metrics):
    history = learn("CartPole-v1", config).history
    assert [list(update) for update in history.updates] == [["step", *metrics.split()]]
    panels = classic.plot_learning_curve(history).axes[1:]
    assert [panel.lines[0].get_ydata()[0] for panel in panels] == list(history.latest_metrics().values())
