"""What each of the report's charts shows, in a few words. docs/metrics.md has the definitions."""

from fnmatch import fnmatchcase

# The first pattern that fits is used. An evaluation's metric has the same meaning, on held-out prompts.
_MEANINGS = {
    "reward": "Mean reward. It should rise.",
    "reward_change": "Reward now, minus before training.",
    "reward_std": "How far the rewards differ.",
    "*frac_reward_zero_std": "Share of groups that tied. GRPO learns nothing from those.",
    "datasets/*/reward": "Mean reward on this dataset.",
    "datasets/*/reward_change": "Reward on this dataset now, minus before training.",
    "*prompts": "How many prompts there were.",
    "rewards/*/mean": "This reward alone, before its weight.",
    "rewards/unscored": "Replies that got no reward, and were not trained on.",
    "rewards/failed": "Share of replies on which a reward raised or timed out.",
    "rewards/retries": "Reward calls that had to be made again.",
    "pass@*": "Chance that at least one of so many replies is right.",
    "*correct": "Share of replies that were right.",
    "wrong": "Share of replies that gave a wrong answer.",
    "unparsed": "Share of replies in which no answer was found.",
    "unscored": "Share of replies that got no reward.",
    "*truncated": "Share of replies that the length limit cut short and that failed.",
    "entropy": "How varied the replies are. Near 0, the model has stopped exploring.",
    "kl": "Distance from the starting model, in nats a token.",
    "kl_per_reply": "Distance from the starting model, in nats a reply.",
    "teacher_kl": "Distance from the teacher. It should fall.",
    "approx_kl": "How far this step's updates moved the model.",
    "beta": "Weight of the KL term.",
    "*mean_length": "Tokens in a reply, on average.",
    "completions/min_length": "Tokens in the shortest reply.",
    "completions/max_length": "Tokens in the longest reply.",
    "completions/clipped_ratio": "Share of replies that a limit cut short.",
    "completions/tokens": "Tokens sampled in the step.",
    "completions/trained": "Replies that entered the loss.",
    "clip_ratio/*": "Share of tokens whose change was clipped.",
    "sampling/*": "Gap between the sampler's and the trainer's log-probabilities.",
    "loss": "Not a measure of progress: advantages are centred anew at each step.",
    "grad_norm": "Size of the gradient before clipping. Spikes mean unstable steps.",
    "learning_rate": "The rate that the schedule gave.",
    "updates": "Optimizer updates in the step. 0 means that there was no signal.",
    "updates_not_finite": "Updates that were dropped, since their gradient overflowed.",
    "value_loss": "The critic's error.",
    "value_mean": "The reward that the critic expects.",
    "explained_variance": "1 is a perfect critic, and 0 is no better than a constant.",
    "episodes/mean_turns": "The model's turns in an episode.",
    "episodes/ended_by_*": "Share of episodes that ended in this way.",
    "tools/call_frequency": "Tool calls in an episode.",
    "tools/failure_frequency": "Share of tool calls that failed.",
    "rows_skipped": "Rows that were passed over: held out, too long, or resting after a tie.",
    "staleness": "Steps by which the oldest token's weights lagged.",
    "step_time": "Seconds for the step.",
    "time/*": "Seconds in this part of the step.",
    "wait_time/*": "Share of the step in which this side waited for the other.",
}


def meaning(metric: str) -> str:
    name = metric.removeprefix("eval_")
    return next((text for pattern, text in _MEANINGS.items() if fnmatchcase(name, pattern)), "Logged by your own code.")
