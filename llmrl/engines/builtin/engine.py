"""The built-in engine: a paged KV cache, in which episodes share what they can, and come and go one by one."""

from dataclasses import replace
from functools import cached_property

import torch

from llmrl.engines.builtin.checks import graphs_agree, kernel_agrees
from llmrl.engines.builtin.fused import FusedLayout
from llmrl.engines.builtin.graphs import Graphs, recorder_for
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.portable import PortableLayout
from llmrl.engines.builtin.rollout import Budget, BuiltinRollout, Runner
from llmrl.engines.in_process import InProcessEngine
from llmrl.engines.protocol import Sampling
from llmrl.models.fallback import passes_check
from llmrl.models.fast.fused_trunk import choose_trunk
from llmrl.models.hardware import has_kernels, total_memory
from llmrl.models.network import Network


class BuiltinEngine(InProcessEngine):
    def __init__(self, view: Network, device: torch.device, max_cache_tokens: int | None) -> None:
        super().__init__(view, device)
        self._network = view
        # Past these sizes a pass is no faster for each token, and only takes more memory.
        self._budget = Budget(max_cache_tokens, rows=256, pass_tokens=2048)
        if device.type == "cuda":
            # Graphs keep their logits, which may take about a thirtieth of the card.
            rows = min(total_memory(device) // (200 * view.config.vocab_size), 1024)
            self._budget = Budget(max_cache_tokens, max(rows, 8), pass_tokens=8192)

    @torch.inference_mode()
    def start(self, sampling: Sampling) -> BuiltinRollout:
        self.prepare_weights()
        if self._runner.graphs:
            self._runner.graphs.prepare()
        return BuiltinRollout(self._runner, self._budget, sampling)

    @cached_property
    def _runner(self) -> Runner:
        """The fastest way that passes its checks. They wait for a rollout: a sharded policy is not whole before."""
        network = self._network
        kinds, dtype, device, trunk = network.traits.attention, network.dtype, network.device, choose_trunk(network)

        def kernels_agree() -> bool:
            return all(kernel_agrees(kind, dtype, device) for kind in set(kinds.values()))

        if not (has_kernels(device) and passes_check("the fused kernel for sampling", kernels_agree)):
            return Runner(network, trunk, Pool(kinds, PortableLayout.page_size(dtype), dtype, device), PortableLayout)
        runner = Runner(network, trunk, Pool(kinds, FusedLayout.page_size, dtype, device), FusedLayout.of)
        # A graph would hold the addresses of recurrent states, which last for one rollout.
        if network.traits.states or (record := recorder_for(device)) is None:
            return runner
        graphs = Graphs(network, trunk, runner.pool, record, self._budget.rows)
        recorded = replace(runner, graphs=graphs)

        def replay_agrees() -> bool:
            graphs.prepare()
            return graphs_agree(recorded)

        return recorded if passes_check("CUDA graphs for decoding", replay_agrees) else runner
