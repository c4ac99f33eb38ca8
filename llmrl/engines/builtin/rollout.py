"""One rollout of the built-in engine: it runs the passes that the scheduler plans."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from llmrl.engines.builtin.graphs import Graphs
from llmrl.engines.builtin.pages import Plan
from llmrl.engines.builtin.pictures import hidden_with_pictures, look_at
from llmrl.engines.builtin.pool import Pool, StateStore
from llmrl.engines.builtin.scheduler import Scheduler
from llmrl.engines.builtin.states import States
from llmrl.engines.drawing import Draft, Drawn, accept, extend, next_uniforms
from llmrl.engines.protocol import Reply, Request, Rollout, Sampling
from llmrl.models.attention.interface import Layout
from llmrl.models.fast.fused_trunk import Trunk
from llmrl.models.hardware import upload, working_memory
from llmrl.models.network import Network
from llmrl.models.recurrent.segments import Recurrence

logger = logging.getLogger("llmrl")

_MIN_PASS_TOKENS = 256
_STATES_A_ROW = 3  # its own, its prompt's, and room to grow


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


class BuiltinRollout(Rollout):
    def __init__(self, runner: Runner, budget: Budget, sampling: Sampling) -> None:
        self._runner, self._budget, self._sampling = runner, budget, sampling
        self._memory = working_memory(runner.pool.device)
        states = runner.network.traits.states
        self._scheduler = Scheduler(runner.pool.page_size, *self._limits(), States() if states else None)
        self._states = StateStore(states, runner.pool.device)
        self._stage: Literal["reserve", "prefill", "decode"] = "reserve"
        self._in_flight: tuple[list[Draft], Callable[[], Drawn]] | None = None

    def _limits(self) -> tuple[int, int]:
        """The most tokens and rows in the cache. Recurrent states get half of its memory."""
        traits, memory, rows = self._runner.network.traits, self._memory, self._budget.rows
        if traits.states:
            memory //= 2
            rows = min(rows, max(memory // (_STATES_A_ROW * traits.state_bytes), 1))
        return self._budget.cache_tokens or memory // self._runner.pool.token_bytes, rows

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None

    def submit(self, request: Request) -> None:
        while request.pictures:
            try:
                self._scheduler.pictures[request.key] = look_at(self._runner.network, request.pictures)
                break
            except torch.OutOfMemoryError:
                self._stage = "reserve"
                if not (self._runner.pool.capacity and self._lower_budget()):
                    raise
            self._drop_cache()
        self._scheduler.submit(request)

    def release(self, key: int) -> None:
        self._scheduler.release(key)

    def unfinished(self) -> list[Request]:
        return [replace(each.request, begun=(tuple(each.ids), tuple(each.logprobs))) for each in self._scheduler.drafts]

    def close(self) -> None:
        self._runner.pool.release()
        self._states = StateStore(self._runner.network.traits.states, self._runner.pool.device)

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
        self._drop_cache()
        return []

    def _drop_cache(self) -> None:
        self._in_flight = None
        self.close()
        torch.cuda.empty_cache()

    def _lower_budget(self) -> bool:
        """Halves what the failed stage depends on, and starts again with an empty cache. False if nothing is left."""
        budget, scheduler = self._budget, self._scheduler
        before = replace(budget)
        if self._stage == "prefill" and budget.pass_tokens > _MIN_PASS_TOKENS:
            budget.pass_tokens //= 2
        else:
            tokens = scheduler.pages.capacity * scheduler.pages.size
            budget.cache_tokens = max(min(tokens, budget.cache_tokens or tokens) // 2, scheduler.least_tokens)
            if self._stage == "decode":
                budget.rows = max(scheduler.rows // 2, 1)
        if budget == before:
            return False
        tokens, rows = self._limits()
        message = "Sampling ran out of memory, and goes on with max_cache_tokens=%d, %d rows and prefills of %d tokens."
        logger.warning(message, tokens, rows, budget.pass_tokens)
        scheduler.start_again(tokens, rows)
        return True

    def _hidden(self, plan: Plan) -> Tensor:
        runner, scheduler, pool = self._runner, self._scheduler, self._runner.pool
        pool.prepare(scheduler.pages.touched, plan.copies)
        arguments = upload(torch.tensor([plan.ids]), pool.device), runner.layout(pool, plan)
        trunk = partial(hidden_with_pictures, runner.network, pool, plan) if plan.pictures else runner.trunk
        if scheduler.states is None:
            return trunk(*arguments)
        self._states.prepare(scheduler.states.slots.touched)
        return trunk(*arguments, Recurrence(plan.segments, self._states.layers, pool.device, are_stores=True))

    def _step(self) -> list[Reply]:
        runner, scheduler, pool = self._runner, self._scheduler, self._runner.pool
        self._stage = "reserve"
        if (capacity := scheduler.size_pool()) > pool.capacity:
            pool.reserve(capacity)
        self._stage = "prefill"
        for plan in scheduler.prefills(self._budget.pass_tokens):
            self._hidden(plan)

        self._stage = "decode"
        plan, drafts, rows = scheduler.step(ahead=runner.graphs is not None)
        if runner.graphs is None:
            return extend(drafts, runner.network.logits(self._hidden(plan)), self._sampling, rows) if drafts else []
        pool.prepare(scheduler.pages.touched, plan.copies)
        # The device starts on this step before the host looks at the last one.
        launched = (drafts, runner.graphs.launch(plan, next_uniforms(drafts), self._sampling)) if drafts else None
        landed, self._in_flight = self._in_flight, launched
        return accept(landed[0], landed[1](), self._sampling) if landed else []
