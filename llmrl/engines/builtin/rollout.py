"""One rollout of the built-in engine: it runs the passes that the scheduler plans."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llmrl.engines.builtin.graphs import Graphs
from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.scheduler import Scheduler
from llmrl.engines.drawing import Draft, Drawn, accept, extend, next_uniforms
from llmrl.engines.protocol import Reply, Request, Sampling
from llmrl.models.attention.interface import Layout
from llmrl.models.fast.fused_trunk import Trunk
from llmrl.models.hardware import upload, working_memory
from llmrl.models.network import Network

logger = logging.getLogger("llmrl")

_MIN_PASS_TOKENS = 256


@dataclass
class Budget:
    """A rollout that runs out of memory lowers this, for itself and for those that follow."""

    cache_tokens: int | None  # None for as many as the free memory holds
    rows: int
    pass_tokens: int


@dataclass(frozen=True)
class Runner:
    """How this model's passes run on this device."""

    network: Network
    trunk: Trunk
    pool: Pool
    layout: Callable[[Pool, Plan], Layout]
    graphs: Graphs | None = None

    def hidden(self, plan: Plan) -> Tensor:
        return self.trunk(upload(torch.tensor([plan.ids]), self.pool.device), self.layout(self.pool, plan))


class BuiltinRollout:
    def __init__(self, runner: Runner, budget: Budget, sampling: Sampling) -> None:
        self._runner, self._budget, self._sampling = runner, budget, sampling
        pool = runner.pool
        tokens = budget.cache_tokens or working_memory(pool.device) // pool.token_bytes
        self._scheduler = Scheduler(pool.page_size, tokens, budget.rows)
        self._in_flight: tuple[list[Draft], Callable[[], Drawn]] | None = None

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None

    def submit(self, request: Request) -> None:
        self._scheduler.submit(request)

    def release(self, key: int) -> None:
        self._scheduler.release(key)

    def close(self) -> None:
        self._runner.pool.release()

    @torch.inference_mode()
    def step(self) -> list[Reply]:
        try:
            replies = self._step()
        except torch.OutOfMemoryError:
            if not self._lower_budget():
                raise
        else:
            for reply in replies:
                self._scheduler.end_turn(reply.key)
            return replies
        # Only here has the traceback let go of the step's tensors.
        self._in_flight = None
        self._runner.pool.release()
        torch.cuda.empty_cache()
        return []

    def _lower_budget(self) -> bool:
        """Halves it, and starts again with an empty cache. False if nothing is left to halve."""
        budget, scheduler = self._budget, self._scheduler
        before = replace(budget)
        tokens = scheduler.pages.capacity * scheduler.pages.size
        budget.cache_tokens = max(min(tokens, budget.cache_tokens or tokens) // 2, scheduler.least_tokens)
        budget.rows = max(scheduler.rows // 2, 1) if scheduler.rows else budget.rows
        budget.pass_tokens = max(budget.pass_tokens // 2, _MIN_PASS_TOKENS)
        if budget == before:
            return False
        logger.warning("Sampling ran out of memory, and goes on with max_cache_tokens=%d.", budget.cache_tokens)
        scheduler.start_again(budget.cache_tokens, budget.rows)
        return True

    def _step(self) -> list[Reply]:
        runner, scheduler, pool = self._runner, self._scheduler, self._runner.pool
        if (capacity := scheduler.size_pool()) > pool.capacity:
            pool.reserve(capacity)
        for plan in scheduler.prefills(self._budget.pass_tokens):
            pool.prepare(scheduler.pages.touched, plan.copies)
            runner.hidden(plan)

        plan, drafts, rows = scheduler.step(ahead=runner.graphs is not None)
        pool.prepare(scheduler.pages.touched, plan.copies)
        if runner.graphs is None:
            return extend(drafts, runner.network.logits(runner.hidden(plan)), self._sampling, rows) if drafts else []
        # The device starts on this step before the host looks at the last one.
        launched = (drafts, runner.graphs.launch(plan, next_uniforms(drafts), self._sampling)) if drafts else None
        landed, self._in_flight = self._in_flight, launched
        return accept(landed[0], landed[1](), self._sampling) if landed else []
