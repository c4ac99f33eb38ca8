"""All randomness is a function of the run's seed and a place in the run, so there is no generator state to save."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """63 bits that are independent for different parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def _global_states() -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_global_states(states: tuple[Any, Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class OwnGlobals:
    """A private state of the global generators of `random`, NumPy and torch, which lasts from one use to the next."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, Any, Any] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _global_states()
        if self._states is None:
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
            torch.default_generator.manual_seed(self._seed)
        else:
            _set_global_states(self._states)
        try:
            yield
        finally:
            self._states = _global_states()
            _set_global_states(outer)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Users' code may draw from the global generators. Seeding them here makes that repeat after a resume."""
    with OwnGlobals(seed).in_use():
        yield


def watch_for_seeding() -> Callable[[], bool]:
    """Gives a test of whether any thread has since seeded a global generator, as opposed to drawing from it.

    Each has a mark that seeding wipes: the spare value of `random.gauss` (which only that function also takes),
    NumPy's seed sequence, and torch's initial seed.
    """
    while random.getstate()[2] is None:
        random.gauss()
    state = np.random.get_state()
    np.random.set_bit_generator(type(np.random.get_bit_generator())(0))
    np.random.set_state(state)

    def marks() -> tuple[Any, ...]:
        return random.getstate()[2], np.random.get_bit_generator().seed_seq, torch.initial_seed()

    first = marks()
    return lambda: marks() != first
