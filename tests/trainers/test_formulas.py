"""Whole steps against each method's formula, written as loops over the model's own forward pass."""

import copy
from statistics import fmean, pstdev, stdev

import pytest
import torch

from llmrl import GRPOConfig
from llmrl.runs.state import Position
from tests.tiny import (
    STOP_IDS,
    Spy,
    flat_gradient,
    make_model,
    make_trainer,
    own_distributions,
    own_logprobs,
    relative_error,
    spied_run,
)

LIMIT = 12
# Each paper, stated apart from the presets.
PAPERS = {
    "grpo": {"average": "sequences", "kl_loss": 0.04},
    "dr_grpo": {"average": LIMIT, "baseline": "mean"},
    "dapo": {"high": 0.28, "buffer": 0.2 * LIMIT},
    "gspo": {"average": "sequences", "by_sequence": True, "low": 3e-4, "high": 4e-4},
    "cispo": {"weight_cap": 5.0, "buffer": 0.2 * LIMIT},
    "rloo": {"average": 1, "baseline": "others", "low": 1, "high": float("inf"), "kl_reward": 0.05},
    "reinforce++": {"baseline": "returns", "kl_reward": 0.01},
}
CASES = [
    *(({"preset": name}, paper) for name, paper in PAPERS.items()),
    ({"entropy_coef": 0.1, "temperature": 0.5, "beta": 0.3}, {"entropy": 0.1, "temperature": 0.5, "kl_loss": 0.3}),
    ({"trust_region": "dual_clip", "max_ratio": 1.3, "scale_rewards": "batch"}, {"dual": 1.3, "baseline": "batch"}),
    ({"mask_truncated_completions": True}, {"mask": True}),
]


def nudge(model, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)


def advantages_by_loop(groups, old, reference, paper):
    """For each episode, an advantage for each token."""
    buffer, baseline = paper.get("buffer"), paper.get("baseline", "group")
    table = []
    for group in groups:
        table.append([])
        for episode, score in zip(group.episodes, group.scores):
            overlong = max(episode.num_actions - (LIMIT - buffer), 0) / buffer if buffer else 0
            rewards = (-paper.get("kl_reward", 0) * (old[id(episode)] - reference[id(episode)])).tolist()
            rewards[-1] += score.reward - overlong
            table[-1].append([sum(rewards[token:]) for token in range(len(rewards))])
    if baseline == "returns":
        everything = [value for row in table for returns in row for value in returns]
        return [[(value - fmean(everything)) / pstdev(everything) for value in each] for row in table for each in row]
    advantages = []
    for row in table:
        totals = [returns[0] for returns in row]
        for index, returns in enumerate(row):
            others = totals[:index] + totals[index + 1 :]
            advantage = totals[index] - fmean(others if baseline == "others" else totals)
            spread = {"group": totals, "batch": [returns[0] for row in table for returns in row]}.get(baseline)
            advantages.append([advantage / (stdev(spread) + 1e-4) if spread else advantage] * len(returns))
    return advantages


def loss_by_loop(model, episodes, advantages, old, reference, paper):
    kept = [(e, a) for e, a in zip(episodes, advantages) if not (paper.get("mask") and e.truncated)]
    average, temperature, total = paper.get("average", "tokens"), paper.get("temperature", 1.0), 0
    for episode, own_advantages in kept:
        logprobs, before = own_logprobs(model, episode, temperature), old[id(episode)]
        distributions = own_distributions(model, episode, temperature)
        for token, advantage in enumerate(own_advantages):
            own_ratio = (logprobs[token] - before[token]).exp()
            ratio = (logprobs - before).mean().exp() if paper.get("by_sequence") else own_ratio
            clipped = ratio.clamp(1 - paper.get("low", 0.2), 1 + paper.get("high", 0.2))
            gain = min(ratio * advantage, clipped * advantage)
            if "dual" in paper and advantage < 0:
                gain = gain.clamp(min=paper["dual"] * advantage)
            if "weight_cap" in paper:
                gain = min(ratio.item(), paper["weight_cap"]) * advantage * logprobs[token]
            gap = reference[id(episode)][token] - logprobs[token]
            gain = gain - paper.get("kl_loss", 0) * own_ratio * (gap.exp() - gap - 1)
            gain = gain - paper.get("entropy", 0) * (distributions[token].exp() * distributions[token]).sum()
            if average == "tokens":
                total = total - gain / sum(each.num_actions for each, _ in kept)
            else:
                total = total - gain / len(kept) / (episode.num_actions if average == "sequences" else average)
    return total


def off_policy_update(trainer, model):
    """Samples after moving away from the reference, and updates after moving again, so that every term is active."""
    reference = copy.deepcopy(model)
    nudge(model, 1)
    old, spy = copy.deepcopy(model), Spy(trainer)
    trainer.session.restart()
    position = Position(beta=trainer.args.beta)
    experience = trainer.loop.explore(position)
    nudge(model, 2)
    _, metrics = trainer.loop.learn(position, experience)
    return reference, old, spy, metrics


@pytest.mark.parametrize(("options", "paper"), CASES)
def test_group_methods_equal_their_formulas(tmp_path, options, paper):
    model = make_model(stop_ids=STOP_IDS[:20])
    fixed = {"num_iterations": 2, "num_minibatches": 1, "learning_rate": 0.0, "max_grad_norm": 0.0}
    trainer = make_trainer(tmp_path, model=model, prompts_per_step=3, max_completion_length=LIMIT, **fixed, **options)
    start, sampler, spy, metrics = off_policy_update(trainer, model)

    episodes = [episode for group in spy.groups[0] for episode in group.episodes]
    assert {episode.truncated for episode in episodes} == {True, False}
    with torch.no_grad():
        old, reference = (
            {id(episode): own_logprobs(network, episode, paper.get("temperature", 1.0)) for episode in episodes}
            for network in (sampler, start)
        )
    advantages = advantages_by_loop(spy.groups[0], old, reference, paper)
    expected = loss_by_loop(model, episodes, advantages, old, reference, paper)
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)
    assert relative_error(spy.gradients[0], flat_gradient(model.parameters())) < 1e-4
    assert (metrics["clip_ratio/region_mean"] > 0) == (options.get("preset") not in ("rloo", "cispo"))


def test_every_preset_has_a_formula():
    assert PAPERS.keys() == GRPOConfig.presets.keys()


@pytest.mark.parametrize(("critic", "lam"), [("shared", 0.7), ("separate", 0.7), ("shared", "adaptive")])
def test_ppo_equals_its_formula(tmp_path, critic, lam):
    model, gamma, critic_lam, beta = make_model(stop_ids=[1, *range(255, 262)]), 0.9, 0.95, 0.2
    options = {"critic": critic, "lam": lam, "gamma": gamma, "critic_lam": critic_lam, "beta": beta, "vf_coef": 0.5}
    fixed = {"learning_rate": 0.0, "value_head_learning_rate": 0.0, "max_grad_norm": 0.0, "max_completion_length": 30}
    trainer = make_trainer(tmp_path, "ppo", model=model, **options, **fixed)
    head = (trainer.session.networks.critic or trainer.session.networks.policy).value_head
    assert not head.weight.any() and not head.bias.any()
    head.weight.data.normal_()
    own_trunk = copy.deepcopy(model.model)
    start, sampler, spy, metrics = off_policy_update(trainer, model)
    old_trunk, trunk = (sampler.model, model.model) if critic == "shared" else (own_trunk, own_trunk)

    def values(network, episode):
        ids = torch.tensor([episode.prompt_ids + episode.completion_ids])
        return head(network(input_ids=ids).last_hidden_state[0, len(episode.prompt_ids) - 1 : -1])

    steps = []
    for episode, score in (pair for group in spy.groups[0] for pair in zip(group.episodes, group.scores)):
        old, old_values = own_logprobs(sampler, episode).tolist(), [*values(old_trunk, episode).tolist(), 0]
        rewards = [-beta * (own - other) for own, other in zip(old, own_logprobs(start, episode).tolist())]
        rewards[-1] += score.reward
        policy_lam = max(1 - 1 / (0.05 * len(old)), 0) if lam == "adaptive" else lam
        logprobs, new_values = own_logprobs(model, episode), values(trunk, episode)
        advantage = surplus = 0
        for token in reversed(range(len(old))):
            error = rewards[token] + gamma * old_values[token + 1] - old_values[token]
            advantage, surplus = error + gamma * policy_lam * advantage, error + gamma * critic_lam * surplus
            ratio = (logprobs[token] - old[token]).exp()
            steps.append((advantage, old_values[token] + surplus, ratio, new_values[token], old_values[token]))

    raw, returns, _, _, old_values = zip(*steps)
    expected = 0
    for advantage, target, ratio, value, old_value in steps:
        advantage = (advantage - fmean(raw)) / pstdev(raw)
        bounded = value.clamp(old_value - 0.2, old_value + 0.2)
        expected = expected - min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) / len(steps)
        expected = expected + 0.5 * max((value - target) ** 2, (bounded - target) ** 2) / 2 / len(steps)
    expected.backward()
    weights = [*model.parameters(), *(own_trunk.parameters() if critic == "separate" else ()), *head.parameters()]
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-3)
    assert relative_error(spy.gradients[0], flat_gradient(weights)) < 1e-4
    residuals = [target - value for target, value in zip(returns, old_values)]
    assert metrics["explained_variance"] == pytest.approx(1 - pstdev(residuals) ** 2 / pstdev(returns) ** 2, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("grpo", {"preset": preset}) for preset in PAPERS),
        ("grpo", {"use_peft": True, "max_steps": 50, "learning_rate": 3e-3}),
        ("ppo", {}),
        ("ppo", {"critic": "separate", "use_peft": True, "max_steps": 50, "learning_rate": 3e-3}),
    ],
)
@pytest.mark.long
def test_reward_rises(tmp_path, kind, options):
    model = make_model(stop_ids=[1], initializer_range=0.2)
    settings = {"max_steps": 20, "num_generations": 8, "max_completion_length": 5, "learning_rate": 1e-2, **options}
    trainer, _ = spied_run(tmp_path, kind, model=model, **settings)
    rewards = [step["reward"] for step in trainer.state.log_history]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
