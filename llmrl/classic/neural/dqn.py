"""Deep Q-learning with experience replay and a target network (Mnih et al. 2015)."""

from copy import deepcopy
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llmrl.classic.config import DQNConfig
from llmrl.classic.environments import EnvLike
from llmrl.classic.neural.networks import QNetwork, ValueFunction
from llmrl.classic.neural.optimizer import Optimizer
from llmrl.classic.neural.rollout import Collector, Lookahead
from llmrl.classic.result import History, Progress, Result
from llmrl.errors import UsageError


def dqn(
    env: EnvLike, config: DQNConfig = DQNConfig(), seed: int = 0, *, progress: Progress | None = None
) -> Result[QNetwork, ValueFunction]:
    rng, history = np.random.default_rng(seed), History(progress)
    collector = Collector(env, 1, rng, history)
    if not collector.spaces.discrete_actions:
        raise UsageError("DQN needs discrete actions, and these are continuous; use a policy-gradient method")
    online = QNetwork.initial(collector.spaces, config, rng)
    target, optimizer = deepcopy(online), Optimizer(online, config.learning_rate, config)
    replay, updates = ReplayBuffer(config.buffer_size), 0

    def explore(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < config.epsilon_at(history.total_steps / config.total_steps):
            return rng.integers(collector.spaces.action_size, size=1)
        return online.choose(features, None)

    while history.total_steps < config.total_steps:
        optimizer.anneal(history)
        fresh = collector.steps(explore, config.rollout_steps)
        replay.add(fresh.look_ahead(config.n_steps, config.gamma))
        online.observe(fresh.observations)
        if history.total_steps < config.learning_starts:
            continue
        losses = []
        for _ in range(config.gradient_steps):
            if updates % config.target_update_interval == 0:
                target.load_state_dict(online.state_dict())
            batch = replay.sample(config.batch_size, rng)
            values = online(batch.observations).gather(-1, batch.actions[:, None]).squeeze(-1)
            loss = F.mse_loss(values, q_targets(online, target, batch, config))
            optimizer.descend(loss)
            losses.append(loss.item())
            updates += 1
        history.add_update(value_loss=fmean(losses))
    return Result(online, online.value, history)


@torch.no_grad()
def q_targets(online: QNetwork, target: QNetwork, batch: Lookahead, config: DQNConfig) -> Tensor:
    """r + gamma Q_target(s', a'), over n steps. In Double DQN (van Hasselt et al. 2016) `online` chooses a'."""
    next_values = target(batch.reached)
    best = (online(batch.reached) if config.double else next_values).argmax(-1, keepdim=True)
    return batch.rewards + batch.discounts * next_values.gather(-1, best).squeeze(-1)


class ReplayBuffer:
    """The latest `capacity` transitions."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0

    def add(self, batch: Lookahead) -> None:
        if self._added == 0:
            self._stored = Lookahead(*(column.new_empty(self._capacity, *column.shape[1:]) for column in batch))
        rows = (self._added + torch.arange(len(batch.rewards))) % self._capacity
        for stored, column in zip(self._stored, batch):
            stored[rows[-self._capacity :]] = column[-self._capacity :]
        self._added += len(rows)

    def sample(self, size: int, rng: np.random.Generator) -> Lookahead:
        rows = torch.from_numpy(rng.integers(min(self._added, self._capacity), size=size))
        return Lookahead(*(column.index_select(0, rows) for column in self._stored))
