"""The scheduler against a cache of symbols, in which each slot holds the whole text up to its token."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmrl.engines.builtin import scheduler as scheduling
from llmrl.engines.builtin.scheduler import Scheduler
from llmrl.engines.builtin.table import PageTable
from llmrl.engines.drawing import accept
from llmrl.engines.protocol import Request, Sampling

SAMPLING = Sampling(1.0, 0, 1.0, frozenset([0]), (), str)
PAGE = 4


class Cache:
    def __init__(self):
        self.slots, self.computed = {}, 0

    def run(self, plan, drawn=()):
        """The text that each token reads, itself included."""
        before = dict(self.slots)
        for target, source in plan.copies.items():
            self.slots |= {target * PAGE + n: before.get(source * PAGE + n) for n in range(PAGE)}
        if not plan.ids:
            return []
        table, ids = PageTable.of(plan, PAGE), [drawn[~token] if token < 0 else token for token in plan.ids]
        assert len(set(table.slots)) == len(table.slots)
        self.slots |= {slot: ids[source] for source, slot in zip(table.sources, table.slots)}
        self.computed += len(ids)
        return [
            tuple(self.slots[table.pages[offset + n // PAGE] * PAGE + n % PAGE] for n in range(position + 1))
            for offset, position in zip(table.offsets, table.positions)
        ]


def next_token(text, key):
    """Depends on all of the text. Siblings often agree."""
    return random.Random(hash((text, key % 2 if len(text) % 5 else key))).choice([0, 1, 1, 1, 1, 2, 2, 3])


def converse(prompts, budget, rows, pass_tokens, *, ahead):
    """Two turns each, with a wait between. Returns the final texts, the scheduler and the cache."""
    scheduler, cache, texts = Scheduler(PAGE, budget, rows), Cache(), dict(enumerate(prompts))
    waits, turns = {key: key % 7 // 5 * 4 for key in texts}, dict.fromkeys(texts, 2)
    in_flight, drawn = None, []
    while waits or scheduler.busy or in_flight:
        for key in [key for key, steps in waits.items() if not steps]:
            del waits[key]
            scheduler.submit(Request(key, texts[key], 9, 0, len(prompts[key]) + 27))
        waits = {key: steps - 1 for key, steps in waits.items()}
        capacity = scheduler.size_pool()
        for plan in scheduler.prefills(pass_tokens):
            assert len(plan.ids) <= pass_tokens
            cache.run(plan)
        plan, drafts, their_rows = scheduler.step(ahead=ahead)
        assert len(drafts) <= rows and scheduler.pages.touched <= capacity
        read = cache.run(plan, drawn)
        drawn = [
            next_token(read[row], draft.request.key) for draft, row in zip(drafts, their_rows or range(len(drafts)))
        ]
        landed = (drafts, drawn) if drafts else None
        if ahead:
            landed, in_flight = in_flight, landed
        for reply in accept(landed[0], (landed[1], [0.0] * len(landed[1])), SAMPLING) if landed else ():
            key = reply.key
            scheduler.end_turn(key)
            turns[key] -= 1
            texts[key] += reply.ids + (7,) * (key % 4 * 3) * turns[key]
            if turns[key]:
                waits[key] = key % 3 * 5
            else:
                scheduler.release(key)
    assert not any(turns.values())
    return list(texts.values()), scheduler, cache


def alone(text, key):
    for is_first in (True, False):
        for _ in range(9):
            text += (next_token(text, key),)
            if text[-1] == 0:
                break
        text += (7,) * (key % 4 * 3) * is_first
    return text


prompt_lists = st.lists(st.lists(st.sampled_from([1, 1, 1, 2]), min_size=1, max_size=14).map(tuple), min_size=1)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("budget", [1, 70, 10_000])
@given(prompt_lists, st.sampled_from([1, 3, 100]), st.sampled_from([1, 5, 100]), st.integers(1, 4))
def test_every_token_reads_its_own_text_and_every_page_comes_back(ahead, budget, prompts, rows, pass_tokens, group):
    prompts = [prompt for prompt in prompts for _ in range(group)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduling, "_HEADROOM", 0)  # so that episodes often give way
        texts, scheduler, _ = converse(prompts, budget, rows, pass_tokens, ahead=ahead)
    assert texts == [alone(prompt, key) for key, prompt in enumerate(prompts)]
    assert scheduler.pages.free == scheduler.pages.capacity <= max(budget, 48) // PAGE


def test_episodes_give_way_only_when_pages_run_out(monkeypatch):
    monkeypatch.setattr(scheduling, "_HEADROOM", 0)
    prompts = [(key + 10,) * 3 for key in range(12)]
    roomy, tight = (converse(prompts, budget, 100, 100, ahead=False) for budget in (10_000, 70))
    assert roomy[2].computed == sum(len(text) - 1 for text in roomy[0]) < tight[2].computed
