"""How cost grows with the size of a job, on tiny random models, where llmrl's own work is most of it."""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2]))

import openai
import psutil
from staleness import in_own_process
from transformers import TrainerCallback
from workloads import varied_reward

from llmrl import Feedback
from llmrl.engines.protocol import Sampling
from tests import tiny, vision

TURN_TOKENS, STEPS = 16, 500
CLIENT = openai.AsyncOpenAI(api_key="none", max_retries=0)


def train(**options):
    """The steps' metrics."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        trainer = tiny.make_trainer(folder, rewards=varied_reward, learning_rate=1e-6, **options)
        trainer.train()
    return [step for step in trainer.state.log_history if "step_time" in step]


class Again:
    def reset(self):
        pass

    def on_reply(self, text):
        return Feedback("Again.")


def agent_of(turns):
    async def agent(prompt, base_url, api_key):
        client, messages = CLIENT.with_options(base_url=base_url, api_key=api_key), list(prompt)
        for _ in range(turns):
            reply = await client.chat.completions.create(model="any", messages=messages, max_tokens=TURN_TOKENS)
            messages += [reply.choices[0].message, {"role": "user", "content": "Again."}]

    return agent


def replies(scale):
    return {"max_completion_length": 200 * scale}


def environment_turns(scale):
    turns = {"max_turns": 6 * scale, "max_turn_length": TURN_TOKENS, "max_completion_length": 400 * scale}
    return turns | {"environment_factory": Again, "rows": [{"prompt": [{"role": "user", "content": "Go."}]}]}


def agent_turns(scale):
    return {"agent": agent_of(6 * scale), "max_turns": 6 * scale, "max_completion_length": 400 * scale}


def time_growth():
    Sampling.may_stop = lambda self, token: False  # Every reply runs to its limit.
    print("| | Rollout | Update | Step |\n|---|---|---|---|")
    for job in (replies, environment_turns, agent_turns):
        times = []
        for scale in (1, 10):
            model = tiny.make_model(max_position_embeddings=8192)
            steps = train(model=model, max_steps=3, **job(scale))[1:]
            times.append(
                [median(step[name] for step in steps) for name in ("time/rollout", "time/update", "step_time")]
            )
        cells = [f"{small:.2f} to {large:.2f} s, {large / small:.0f}x" for small, large in zip(*times)]
        print(f"| {job.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


def sampling_ahead():
    return {"max_staleness": 2}


def pictures():
    def rows():
        for seed in count():
            yield {"prompt": vision.asking(vision.noise(seed, (300, 300)), "What?")}

    return {"model": vision.make_seer(), "tokenizer": vision.make_processor("smolvlm"), "rows": rows}


def agents():
    return {"agent": agent_of(2), "max_completion_length": 120}


def megabytes(job):
    held = []

    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            held.append(psutil.Process().memory_info().rss / 1e6)

    train(max_steps=STEPS, callbacks=[Watch()], **job())
    return [held[step - 1] for step in (STEPS // 10, STEPS // 2, STEPS)]


def memory_growth():
    print(f"| MB after step | {STEPS // 10} | {STEPS // 2} | {STEPS} |\n|---|---|---|---|")
    for job in (sampling_ahead, pictures, agents):
        cells = [f"{each:.0f}" for each in in_own_process(megabytes, job)]
        print(f"| {job.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    benchmarks = {"time": time_growth, "memory": memory_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks, help="ten times the tokens or turns; memory over many steps")
    benchmarks[parser.parse_args().benchmark]()
