import copy
import dataclasses
import pickle
from pathlib import Path

import pytest

from llmrl import GRPOConfig, PPOConfig, UsageError


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (GRPOConfig, {"lerning_rate": 1}, "Did you mean learning_rate"),
        (GRPOConfig, {"per_device_train_batch_size": 4}, "prompts_per_step"),
        (PPOConfig, {"gradient_accumulation_steps": 4}, "max_tokens_per_batch"),
        (GRPOConfig, {"top_p": 0.9}, "bias the gradient"),
        (GRPOConfig, {"temperature": 0}, "temperature must be above 0"),
        (GRPOConfig, {"beta": float("nan")}, "beta must be float"),
        (GRPOConfig, {"max_steps": 2.5}, "max_steps must be int"),
        (GRPOConfig, {"stop_strings": "END"}, "stop_strings must be list"),
        (GRPOConfig, {"preset": "dpo"}, "dr_grpo"),
        (GRPOConfig, {"num_generations": 1}, "at least 2"),
        (GRPOConfig, {"preset": "cispo", "epsilon_high": 5.0}, "max_ratio"),
        (GRPOConfig, {"num_minibatches": 99}, "only 64 completions"),
        (GRPOConfig, {"num_generations": 10**9}, "num_generations must be at most 16384"),
        (GRPOConfig, {"prompts_per_step": 10**9}, "the limit is 1,048,576"),
        (PPOConfig, {"lam": 1.5}, "at most 1"),
        (PPOConfig, {"adaptive_kl_target": 6.0}, "beta, which is 0"),
        (PPOConfig, {"target_kl": 0.1}, "only one"),
        (PPOConfig, {"critic_model": "judge"}, "critic=separate"),
        (PPOConfig, {"critic_warmup_steps": 5, "max_steps": 5}, "never learn"),
        (PPOConfig, {"num_generations_eval": 4}, "eval_temperature"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(config_class, options, message):
    with pytest.raises(UsageError, match=message):
        config_class(**options)


def test_given_options_win_over_a_preset_even_at_their_defaults():
    config = GRPOConfig(preset="grpo", beta=0.0, output_dir=Path("somewhere"))
    assert (config.beta, config.normalizer, config.output_dir) == (0, "sequences", "somewhere")
    assert dataclasses.replace(config, seed=1).beta == 0


@pytest.mark.parametrize("replace", [dataclasses.replace, copy.replace])
@pytest.mark.parametrize(
    "before", [{}, {"seed": 1, "beta": 0.0}, {"preset": "gspo"}, {"preset": "dapo", "epsilon": 0.1}]
)
@pytest.mark.parametrize("changes", [{"preset": "dr_grpo"}, {"preset": "dapo", "max_resamples": 0}, {"preset": None}])
def test_replacing_options_is_the_same_as_giving_them(replace, before, changes):
    copied = pickle.loads(pickle.dumps(GRPOConfig(**before)))
    assert replace(copied, **changes) == GRPOConfig(**before | changes)
