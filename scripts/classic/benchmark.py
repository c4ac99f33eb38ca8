"""Times PPO and DQN on CartPole-v1 against stable-baselines3 (`pip install stable-baselines3`).

Both sides get the same networks and hyperparameters, one thread, and a process for each run. The peer also gets
fused Adam, no distribution checks, and no monitor or environment checker, all of which make it faster.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import torch

ENV, EVALUATION_EPISODES, WARM_UP_STEPS = "CartPole-v1", 20, 1280


def llmrl_ppo(steps, seed):
    from llmrl.classic import PPOConfig, ppo

    config = PPOConfig(
        total_steps=steps,
        num_envs=8,
        rollout_steps=32,
        num_minibatches=1,
        epochs=20,
        gamma=0.98,
        lam=0.8,
        learning_rate=1e-3,
        value_learning_rate=1e-3,
        normalize_observations=False,
    )
    return ppo(ENV, config, seed).policy.act


def llmrl_dqn(steps, seed):
    from llmrl.classic import DQNConfig, dqn

    return dqn(ENV, DQNConfig(total_steps=steps), seed).policy.act


def peer(algorithm, steps, seed, num_envs, policy_kwargs, **settings):
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.distributions.Distribution.set_default_validate_args(False)
    envs = DummyVecEnv([lambda: gym.make(ENV, disable_env_checker=True)] * num_envs)
    policy_kwargs = {**policy_kwargs, "optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    model = algorithm("MlpPolicy", envs, policy_kwargs=policy_kwargs, seed=seed, device="cpu", **settings)
    model.learn(steps, log_interval=None)
    return lambda observation: model.predict(observation, deterministic=True)[0]


def sb3_ppo(steps, seed):
    from stable_baselines3 import PPO

    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    return peer(PPO, steps, seed, 8, {"net_arch": [64, 64]}, learning_rate=lambda left: 1e-3 * max(left, 0), **settings)


def sb3_dqn(steps, seed):
    from stable_baselines3 import DQN

    from llmrl.classic import DQNConfig

    ours = DQNConfig()
    shared = ["gamma", "n_steps", "buffer_size", "batch_size", "learning_starts", "gradient_steps"]
    return peer(
        DQN,
        steps,
        seed,
        1,
        {"net_arch": list(ours.hidden_sizes)},
        learning_rate=lambda left: ours.learning_rate * max(left, 0),
        max_grad_norm=ours.max_grad_norm,
        train_freq=ours.rollout_steps,
        exploration_fraction=ours.exploration_fraction,
        exploration_final_eps=ours.epsilon,
        # The peer counts this interval in environment steps.
        target_update_interval=ours.target_update_interval * ours.rollout_steps // ours.gradient_steps,
        **{name: getattr(ours, name) for name in shared},
    )


TRAINERS = {"ppo": {"llmrl": llmrl_ppo, "sb3": sb3_ppo}, "dqn": {"llmrl": llmrl_dqn, "sb3": sb3_dqn}}


def mean_return(act):
    """One loop scores both sides, on the same starts."""
    env, total = gym.make(ENV), 0.0
    for episode in range(EVALUATION_EPISODES):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + reward, terminated or truncated
    return total / EVALUATION_EPISODES


def measure(train, steps, seed):
    train(WARM_UP_STEPS, seed)
    start_up, started = time.process_time(), time.perf_counter()
    act = train(steps, seed)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": seconds, "start-up CPU seconds": start_up, "peak MB": peak, "return": mean_return(act)}


def compare(algorithm, steps, seeds):
    runs = {side: [] for side in TRAINERS[algorithm]}
    for seed in range(seeds):
        for side, results in runs.items():
            command = [sys.executable, __file__, algorithm, f"--steps={steps}", "--one", side, str(seed)]
            results.append(json.loads(subprocess.check_output(command, env={**os.environ, "OMP_NUM_THREADS": "1"})))
    for side, results in runs.items():
        for name in results[0]:
            print(f"{side:6}{name:22}", np.round([result[name] for result in results], 1).tolist())
    ours, theirs = (statistics.median(result["seconds"] for result in results) for results in runs.values())
    print(f"median {ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=TRAINERS)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--one", nargs=2, metavar=("SIDE", "SEED"), help="measure one run in this process")
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(TRAINERS[args.algorithm][args.one[0]], args.steps, int(args.one[1]))))
    else:
        compare(args.algorithm, args.steps, args.seeds)
