import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
from transformers import HfArgumentParser
from trl import TrlParser

from llmrl import GRPOConfig, PPOConfig, UsageError


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (GRPOConfig, {"lerning_rate": 1}, "Did you mean learning_rate"),
        (GRPOConfig, {"per_device_train_batch_size": 4}, "prompts_per_step"),
        (PPOConfig, {"gradient_accumulation_steps": 4}, "max_tokens_per_batch"),
        (PPOConfig, {"nonsense": 1}, "llmrl ppo --help"),
        (GRPOConfig, {"nonsense": 1}, "llmrl grpo --help"),
        (GRPOConfig, {"top_p": 0.9}, "bias the gradient"),
        (GRPOConfig, {"temperature": 0}, "temperature must be above 0"),
        (GRPOConfig, {"beta": float("nan")}, "beta must be float"),
        (GRPOConfig, {"max_steps": 2.5}, "max_steps must be int"),
        (GRPOConfig, {"stop_strings": "END"}, "stop_strings must be list"),
        (GRPOConfig, {"preset": "dpo"}, "dr_grpo"),
        (GRPOConfig, {"adam_beta2": 1}, "adam_beta2 must be below 1"),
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


@pytest.mark.parametrize(
    "options", [{"preset": "rloo", "normalizer": "tokens"}, {"preset": "dapo", "trust_region": "none"}]
)
def test_a_presets_setting_that_a_given_option_leaves_idle_is_no_mistake(options):
    config = GRPOConfig(**options)
    assert GRPOConfig(**dataclasses.asdict(config)) == config


@pytest.mark.parametrize("replace", [dataclasses.replace, copy.replace])
@pytest.mark.parametrize(
    "before", [{}, {"seed": 1, "beta": 0.0}, {"preset": "gspo"}, {"preset": "dapo", "epsilon": 0.1}]
)
@pytest.mark.parametrize("changes", [{"preset": "dr_grpo"}, {"preset": "dapo", "max_resamples": 0}, {"preset": None}])
def test_replacing_options_is_the_same_as_giving_them(replace, before, changes):
    copied = pickle.loads(pickle.dumps(GRPOConfig(**before)))
    assert replace(copied, **changes) == GRPOConfig(**before | changes)


def test_every_bad_option_is_in_one_error_and_only_near_names_are_suggested():
    with pytest.raises(UsageError) as caught:
        GRPOConfig(trust_remote=True, max_length=3, top_p=0.9, seed="x", beta=-1)
    assert str(caught.value).count("\n- ") == 5 and "Did you mean max_turn_length" not in str(caught.value)
    assert "trust_region" not in str(caught.value)
    with pytest.raises(UsageError, match=r"(?s)only one.*normalizer=constant"):
        GRPOConfig(target_kl=0.1, normalizer_length=2)


@pytest.mark.parametrize("parser_class", [HfArgumentParser, TrlParser])
def test_transformers_and_trls_parsers_fill_our_configs(parser_class):
    def parsed(config_class, flags):
        return parser_class(config_class).parse_args_into_dataclasses(flags.split(), look_for_args_file=False)[0]

    assert parsed(GRPOConfig, "") == GRPOConfig() and "(default: 42)" in parser_class(PPOConfig).format_help()
    flags = "--preset gspo --epsilon 0.2 --learning_rate 1e-5 --max_steps 3 --use_peft --no_shuffle_dataset"
    flags += " --report_to wandb trackio --lora_target_modules q_proj --reward_weights 1 -0.5 --stop_strings 7"
    flags += ' --system_prompt 007 --save_total_limit null --chat_template_kwargs {"think":false}'
    assert parsed(GRPOConfig, flags) == GRPOConfig(
        preset="gspo",
        epsilon=0.2,
        learning_rate=1e-5,
        max_steps=3,
        use_peft=True,
        shuffle_dataset=False,
        report_to=["wandb", "trackio"],
        lora_target_modules="q_proj",
        reward_weights=[1, -0.5],
        stop_strings=["7"],
        system_prompt="007",
        save_total_limit=None,
        chat_template_kwargs={"think": False},
    )
    assert [parsed(PPOConfig, f"--lam {lam}").lam for lam in ("adaptive", 0.5)] == ["adaptive", 0.5]
    with pytest.raises(UsageError, match=r"(?s)seed must be int.*beta must be at least 0"):
        parsed(GRPOConfig, "--seed x --beta -1")


def test_trls_parser_reads_our_options_from_yaml(tmp_path):
    (tmp_path / "run.yaml").write_text("preset: grpo\nbeta: 0\nlearning_rate: 1e-5\nseed: 1\nreport_to: [wandb]\n")
    (config,) = TrlParser(GRPOConfig).parse_args_and_config(["--config", str(tmp_path / "run.yaml"), "--seed", "2"])
    assert config == GRPOConfig(preset="grpo", beta=0, learning_rate=1e-5, seed=2, report_to=["wandb"])
