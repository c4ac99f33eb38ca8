"""Summaries of a step's groups."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, get_args

import torch

from llmrl.envs.world import World
from llmrl.redaction import scrubbed
from llmrl.reporting.display import shortened
from llmrl.types import Episode, Finish, Group, Target, Tokens

# An agent may start a branch at every turn, each with most of its history as the prompt.
_BRANCH_PROMPT_CHARACTERS = 4000

type Decode = Callable[[Tokens], str]


def agent_datasets(worlds: Mapping[Any, World]) -> list[str | None]:
    """Those whose episodes an agent runs. Outside a mixture, the only dataset is None."""
    return [dataset for dataset, world in worlds.items() if world.agent is not None]


def scored(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def reward_terms(groups: Sequence[Group]) -> dict[str, float]:
    scores = [score for group in groups for score in group.scores]
    names = dict.fromkeys(name for score in scores for name in score.terms)
    terms = {name: scored(score.terms.get(name) for score in scores) for name in names}
    return {f"rewards/{name}/mean": fmean(values) for name, values in terms.items() if values}


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    given = [score.reward for group in groups for score in group.scores]
    rewards = scored(given)
    return {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": stdev(rewards) if len(rewards) > 1 else None,
        **reward_terms(groups),
        "rewards/unscored": len(given) - len(rewards),
        "frac_reward_zero_std": fmean(group.is_tied for group in groups),
    }


def rollout_metrics(
    groups: Sequence[Group], with_agents: Collection[str | None], *, has_rewards: bool = True
) -> dict[str, float | None]:
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [episode.num_actions for episode in episodes]
    return {
        **(_reward_metrics(groups) if has_rewards else {}),
        # The mean surprise of sampled tokens estimates entropy without bias, and covers groups that are not trained on.
        "entropy": -sum(sum(episode.logprobs) for episode in episodes) / max(sum(lengths), 1),
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(episode.truncated for episode in episodes),
        "completions/tokens": sum(lengths),
        **interaction_metrics(groups, with_agents),
        **{**_dataset_metrics(name, [groups[n] for n in own]) for name, own in places_by_dataset(groups).items()},
    }


def places_by_dataset(groups: Sequence[Group]) -> dict[str, list[int]]:
    """Empty unless the run has a mixture."""
    names = sorted({group.task.dataset for group in groups if group.task.dataset is not None})
    return {name: [place for place, group in enumerate(groups) if group.task.dataset == name] for name in names}


def _dataset_metrics(name: str, groups: Sequence[Group]) -> dict[str, float | None]:
    rewards = _reward_metrics(groups)
    metrics = {key: rewards[key] for key in ("reward", "frac_reward_zero_std")}
    metrics |= {"prompts": len(groups), "mean_length": fmean(e.num_actions for g in groups for e in g.episodes)}
    return {f"datasets/{name}/{key}": value for key, value in metrics.items()}


def interaction_metrics(groups: Sequence[Group], with_agents: Collection[str | None]) -> dict[str, float]:
    """`with_agents` is as from `agent_datasets`. An agent runs its own tools, so their failures are not known."""
    episodes = [episode for group in groups for episode in group.episodes]
    interactions = [episode.interaction for episode in episodes if episode.interaction]
    if not interactions:
        return {}
    own_episodes = [*group.episodes for group in groups if group.task.dataset not in with_agents]
    known = [episode.interaction for episode in own_episodes if episode.interaction]
    failure_share = sum(each.tool_failures for each in known) / max(sum(each.tool_calls for each in known), 1)
    turns = [sum(message["role"] == "assistant" for message in episode.messages) for episode in episodes]
    return {
        "episodes/mean_turns": fmean(turns),
        **{
            f"episodes/ended_by_{end}": fmean(episode.finish == end for episode in episodes) for end in get_args(Finish)
        },
        "tools/call_frequency": sum(each.tool_calls for each in interactions) / len(episodes),
        **({"tools/failure_frequency": failure_share} if known else {}),
    }


def group_to_log(groups: Sequence[Group], step: int) -> Group:
    """One whose rewards differ, if there is any. The datasets of a mixture take turns, so that each gets read."""
    if datasets := [*places_by_dataset(groups).values()]:
        groups = [groups[place] for place in datasets[(step - 1) % len(datasets)]]
    return next((group for group in groups if not group.is_tied), groups[0])


def _conversations(group: Group, episode: Episode, decode: Decode) -> dict[str, Any]:
    *earlier, last = episode.sequences
    record: dict[str, Any] = {"turns": last.messages}
    if (prompt := episode.opening(group.task).rendered) != group.opening.rendered:
        record["prompt"] = prompt
    if earlier:
        record["earlier_branches"] = [
            {"prompt": shortened(decode(each.prompt_ids), _BRANCH_PROMPT_CHARACTERS), "turns": each.messages}
            for each in earlier
        ]
    return record


def group_record(group: Group, targets: Sequence[Target], decode: Decode) -> dict[str, Any]:
    """A group as completions.jsonl holds it."""
    advantages = {id(target.episode): float(torch.as_tensor(target.advantages).mean()) for target in targets}
    completions = [
        {
            **_conversations(group, episode, decode),
            "reward": score.reward,
            "advantage": advantages.get(id(episode)),
            "finish": episode.finish,
            **({"error": scrubbed(episode.error)} if episode.error else {}),
            **({"extras": score.extras} if score.extras else {}),
        }
        for episode, score in zip(group.episodes, group.scores)
    ]
    pictures = {"pictures": [shown.picture.thumbnail() for shown in group.task.pictures]} if group.task.pictures else {}
    return {
        **({"dataset": group.task.dataset} if group.task.dataset else {}),
        "row": group.task.row,
        "prompt": group.opening.rendered,
        **pictures,
        "completions": completions,
    }
