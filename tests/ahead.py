"""For tests of sampling ahead. As a program, it trains in the given folder until it kills itself."""

import asyncio
import random
import signal
import sys
import threading
import time

import torch
from transformers import TrainerCallback

from llmrl import Feedback
from tests.tiny import low_ids, make_trainer, own_logprobs

ROWS = [{"prompt": f"Say {number}:"} for number in range(12)]
TURNS = {"max_completion_length": 60, "max_turn_length": 3}


def rows_of(spy):
    return [[group.task.row for group in groups] for groups in spy.groups]


def unhurried(seed, failure_rate=0.0):
    """An environment and a reward whose calls take random times, and fail at that rate."""
    chance = random.Random(seed)

    class Environment:
        def reset(self):
            time.sleep(chance.choice((0, 0, 0.03)))
            self.turn = 0

        async def on_reply(self, text):
            await asyncio.sleep(chance.choice((0, 0, 0.03, 0.06)))
            if chance.random() < failure_rate / 2:
                raise OSError("lost")
            self.turn += 1
            return Feedback("More.", done=self.turn == 2)

    async def judge(completion_ids):
        await asyncio.sleep(chance.choice((0, 0.05)))
        if chance.random() < failure_rate:
            raise OSError("busy")
        return low_ids([ids or [0] for ids in completion_ids])

    return {"environment_factory": Environment, "rewards": judge, "max_reward_failure_rate": 1.0, **TURNS}


@torch.no_grad()
def versions_of(episode, models):
    """For each action, the index of the model whose log-probability it carries."""
    gaps = torch.stack([own_logprobs(model, episode) for model in models]).sub(torch.tensor(episode.logprobs)).abs()
    gap, versions = gaps.min(0)
    assert gap.max() < 1e-4
    return versions.tolist()


def ages_of(spy, models):
    """For each trained episode, the steps by which each action's weights were behind. `models` has each step's."""
    # A step in which every group ties leaves the weights alone, and the latest of equal versions counts.
    return [
        versions_of(episode, models[step::-1])
        for step, groups in enumerate(spy.groups)
        for group in groups
        for episode in group.episodes
        if episode.num_actions
    ]


def until_killed(folder, seed):
    """Goes on with a run, and appends each step's rows to its metrics. A timer kills the process in mid-run."""

    class Dies(TrainerCallback):
        def on_log(self, args, state, control, **_):
            if seed and len(state.log_history) == 2:
                threading.Timer(random.Random(seed).uniform(0, 0.05), signal.raise_signal, [signal.SIGKILL]).start()

    def row_mask(prompts, log_metric):
        log_metric("rows", sum({2 ** int(prompt[0]["content"][4:-1]) for prompt in prompts}))
        return [0] * len(prompts)

    options = unhurried(seed) | {"rows": ROWS, "max_steps": None, "save_steps": 1, "max_staleness": 2}
    options["rewards"] = [options["rewards"], row_mask]
    make_trainer(folder, callbacks=[Dies()], **options).train(resume_from_checkpoint=True)


if __name__ == "__main__":
    until_killed(sys.argv[1], 1)
