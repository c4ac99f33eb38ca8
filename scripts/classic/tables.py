"""Prints the planning and tabular figures in docs/classic.md, and draws the cliff."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

from llmrl import classic
from llmrl.classic.environments import make_mdp
from llmrl.classic.plots import running_mean

SEEDS = range(5)
CLIFF = classic.TDControlConfig(gamma=1, episodes=1000, step_size=0.5, exploration_fraction=0)
PLANNERS = {
    classic.value_iteration: classic.PlanningConfig,
    classic.policy_iteration: classic.PolicyIterationConfig,
}


def planning():
    for env, gamma in [("FrozenLake-v1", 0.99), ("FrozenLake8x8-v1", 0.99), ("Taxi-v4", 0.99), ("CliffWalking-v1", 1)]:
        mdp = make_mdp(env)
        values = [mdp.start @ plan(mdp, config(gamma=gamma)).values for plan, config in PLANNERS.items()]
        print(f"{env} at gamma {gamma}: start values {np.round(values, 6)}")
    print("gridworld's top row:", classic.exact_values(classic.gridworld(), None, gamma=1)[:4].round(6))


def random_mdp(states, actions, successors):
    rng, pairs = np.random.default_rng(0), states * actions
    cells = np.arange(pairs).repeat(successors), rng.integers(states, size=pairs * successors)
    transitions = sparse.csr_array((rng.dirichlet(np.ones(successors), pairs).ravel(), cells), (pairs, states))
    return classic.MDP.from_arrays(transitions, rng.normal(size=(states, actions)))


def scale():
    for name, mdp in {"random": random_mdp(100_000, 4, 3), "gridworld": classic.gridworld(317)}.items():
        for plan in PLANNERS:
            started = time.perf_counter()
            plan(mdp, PLANNERS[plan](gamma=0.99))
            print(f"{name}, {mdp.num_states:,} states, {plan.__name__}: {time.perf_counter() - started:.1f} s")
    print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


def walk():
    for learn, config in [
        (classic.monte_carlo_prediction, classic.MonteCarloConfig(gamma=1)),
        (classic.td_zero, classic.TDConfig(gamma=1)),
        (classic.n_step_td, classic.NStepTDConfig(gamma=1)),
        (classic.td_lambda, classic.TDLambdaConfig(gamma=1)),
    ]:
        values = np.array([learn("random-walk", config, seed).values[1:6] for seed in SEEDS])
        print(f"{learn.__name__}: largest error {np.abs(values - np.arange(1, 6) / 6).max():.3f}")


def cliff(images):
    env = "CliffWalking-v1"
    for learn in classic.q_learning, classic.sarsa:
        results = [learn(env, CLIFF, seed) for seed in SEEDS]
        greedy = [classic.evaluate(result.policy, env, episodes=1).item() for result in results]
        online = np.mean([result.history.returns for result in results])
        print(f"{learn.__name__}: greedy returns {greedy}, mean return while learning {online:.1f}")
        classic.plot_grid(results[0], env, learn.__name__).savefig(
            images / f"classic_cliff_{learn.__name__}.png", dpi=70
        )


def curves(images):
    """The picture in docs/methods.md."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    planned, predicted, controlled = figure.subplots(1, 3)
    planned.semilogy(classic.value_iteration("FrozenLake8x8-v1").history.residuals)
    planned.set(title="Value iteration on FrozenLake", xlabel="iteration", ylabel="Bellman error")
    for learn, config in [
        (classic.monte_carlo_prediction, classic.MonteCarloConfig),
        (classic.td_zero, classic.TDConfig),
    ]:
        errors = [learn("random-walk", config(episodes=300), seed).history.value_errors for seed in range(20)]
        predicted.plot(np.mean(errors, 0), label=learn.__name__)
    predicted.set(title="The random walk, 20 seeds", xlabel="episode", ylabel="error of the values")
    for learn in classic.q_learning, classic.sarsa:
        returns = [learn("CliffWalking-v1", CLIFF, seed).history.returns for seed in SEEDS]
        controlled.plot(running_mean(np.mean(returns, 0), 20), label=learn.__name__)
    controlled.set(title="CliffWalking, 5 seeds", xlabel="episode", ylabel="return while exploring", ylim=(-100, 0))
    predicted.legend()
    controlled.legend()
    figure.savefig(images / "classic_tables.png", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=Path("docs/images"))
    images = parser.parse_args().images
    planning()
    scale()
    walk()
    cliff(images)
    curves(images)
