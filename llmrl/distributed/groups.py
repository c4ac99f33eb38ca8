"""Brings a batch's episodes to the ranks. All train on their tokens, but only rank 0 reads their text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from llmrl.distributed.ranks import Ranks
from llmrl.types import Episode

type Groups = Sequence[Sequence[Episode]]


def _without_text(episode: Episode) -> Episode:
    """The turns stay, since they are counted."""
    interaction = episode.interaction
    if interaction is not None:
        opening = replace(interaction.opening, prompt="", rendered="", columns={}, tools=())
        interaction = replace(interaction, opening=opening)
    messages = [{"role": message["role"], "content": ""} for message in episode.messages]
    return replace(episode, messages=messages, interaction=interaction)


def gather_groups[T](ranks: Ranks, work: Callable[[], tuple[Groups, T]]) -> list[tuple[Groups, T]]:
    """Like `ranks.gather`, for work that gives groups of episodes and their scores.

    Rank 0 writes the logs and calls `advantage_func`. The others get no text but that of their own episodes.
    """
    if ranks.size == 1:
        return [work()]
    own = ranks.together(work)
    groups, scores = own
    shares: list[tuple[Groups, T]] = ranks.gather(lambda: ([[*map(_without_text, each)] for each in groups], scores))
    shares[ranks.rank] = own
    texts = ranks.send_to_main([[(episode.messages, episode.interaction) for episode in each] for each in groups])
    for rank, by_group in enumerate(texts[1:], 1):
        bare, their_scores = shares[rank]
        whole = [
            [replace(episode, messages=text[0], interaction=text[1]) for episode, text in zip(*pair)]
            for pair in zip(bare, by_group)
        ]
        shares[rank] = whole, their_scores
    return shares
