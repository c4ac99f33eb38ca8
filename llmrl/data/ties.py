"""Lets a prompt whose groups keep tying sit out some epochs, since a tied group teaches nothing."""

from collections.abc import Callable, Iterable

from llmrl.types import Group, Task

# By prompt: how many of its groups in a row have tied, and the epoch in which it is next drawn. It is plain JSON.
type Ties = dict[str, list[int]]

# A prompt sits out 4 epochs after one tie, and then 24 at a time. Epochs get shorter as more prompts sit out.
_GROWTH, _LONGEST_STREAK = 5, 2
LONGEST_REST = _GROWTH**_LONGEST_STREAK


def _key(dataset: str | None, row: int) -> str:
    return f"{dataset or ''}:{row}"


def sits_out(ties: Ties, dataset: str | None, row: int, epoch: int) -> bool:
    return (tie := ties.get(_key(dataset, row))) is not None and epoch < tie[1]


def after_groups(ties: Ties, groups: Iterable[Group], epoch_of: Callable[[Task], int | None]) -> Ties:
    """A group with fewer than two scores says nothing about its prompt."""
    ties = dict(ties)
    for group in groups:
        if sum(score.reward is not None for score in group.scores) > 1:
            streak, _ = ties.pop(key := _key(group.task.dataset, group.task.row), (0, 0))
            if group.is_tied and (epoch := epoch_of(group.task)) is not None:
                streak = min(streak + 1, _LONGEST_STREAK)
                ties[key] = [streak, epoch + _GROWTH**streak]
    return ties
