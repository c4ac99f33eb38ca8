"""The host's time for a decode step of 1,024 rows, the model aside: the GPU's way to decode, with empty graphs."""

import os
import time
from contextlib import closing
from statistics import fmean, median

os.environ["ACCELERATE_USE_CPU"] = "true"

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from llmrl.engines.builtin.fused import FusedLayout
from llmrl.engines.builtin.graphs import Graphs
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.rollout import Budget, BuiltinRollout, Runner
from llmrl.engines.protocol import Request, Sampling
from llmrl.models.network import Network

ROWS, GROUP, PROMPT_TOKENS, REPLY_TOKENS = 1024, 8, 100, 1024


def step_times(stop_strings):
    config = LlamaConfig(vocab_size=8, hidden_size=2, num_hidden_layers=1, num_attention_heads=1)
    network = Network.of(AutoModelForCausalLM.from_config(config), torch.float32)
    pool = Pool(network.traits.attention, FusedLayout.page_size, network.dtype, network.device)
    sampling = Sampling(1.0, 0, 1.0, frozenset([1]), stop_strings, str)

    def nothing(*arguments):
        pass

    graphs = Graphs(network, nothing, pool, lambda step: nothing, ROWS)
    graphs.prepare()
    runner, times = Runner(network, nothing, pool, nothing, graphs), []
    with closing(BuiltinRollout(runner, Budget(None, ROWS, 16384), sampling)) as rollout:
        for key in range(ROWS):
            rollout.submit(
                Request(key, (key // GROUP,) * PROMPT_TOKENS, REPLY_TOKENS, key, PROMPT_TOKENS + REPLY_TOKENS)
            )
        while rollout.busy:
            started = time.perf_counter()
            rollout.step()
            times.append(1000 * (time.perf_counter() - started))
    return times[1:-1]  # without admitting them, and handing them back


if __name__ == "__main__":
    torch.set_num_threads(1)
    for stop_strings in ((), ("</answer>",)):
        times = step_times(stop_strings)
        print(f"Stop strings {stop_strings}: mean {fmean(times):.2f} ms, median {median(times):.2f} ms")
