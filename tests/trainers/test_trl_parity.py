"""TRL's trainers, run for real on our rollouts."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback
from trl.rewards import get_soft_overlong_punishment

from tests.tiny import (
    ROWS,
    Spy,
    flat_gradient,
    low_ids,
    make_model,
    make_tokenizer,
    make_trainer,
    relative_error,
    save,
)

STEPS, GROUP, PROMPTS = 2, 4, 3
CASES = {
    "defaults": ({}, {}),
    "kl and temperature": ({"beta": 0.3, "temperature": 0.7},) * 2,
    "two epochs": ({"num_iterations": 2},) * 2,
    "grpo": ({"preset": "grpo"}, {"loss_type": "grpo", "beta": 0.04}),
    "dr_grpo": ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (
        {"preset": "dapo", "num_iterations": 2, "overlong_buffer": 0.25},
        {"epsilon_high": 0.28, "num_iterations": 2},
    ),
    "gspo": (
        {"preset": "gspo", "learning_rate": 2e-7, "num_minibatches": 1, "num_iterations": 2},
        {
            "importance_sampling_level": "sequence",
            "loss_type": "grpo",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
            "num_iterations": 2,
        },
    ),
    "cispo": (
        {"preset": "cispo", "num_iterations": 2, "overlong_buffer": 0.25},
        {"loss_type": "cispo", "epsilon_high": 5.0, "num_iterations": 2},
    ),
    "rloo": ({"preset": "rloo"}, {"beta": 0.05}),
}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_match(tmp_path, case):
    ours, theirs = CASES[case]
    folder = save(make_model(), tmp_path / "model")
    shared = {"max_completion_length": 12, "max_grad_norm": 0.0, "shuffle_dataset": False}
    trainer = make_trainer(tmp_path / "ours", model=folder, max_steps=STEPS, prompts_per_step=PROMPTS, **shared, **ours)
    spy, weights = Spy(trainer), []
    trainer.session.optimizer.adamw.register_step_post_hook(
        lambda *_: weights.append(copy.deepcopy(trainer.model.state_dict()))
    )
    trainer.train()

    rollouts = iter([[list(e.completion_ids) for group in groups for e in group.episodes] for groups in spy.groups])
    gradients = []

    class Follow(TrainerCallback):
        """Records each gradient, then takes our step, so that Adam cannot amplify rounding."""

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            gradients.append(flat_gradient(model.parameters()))

        def on_step_end(self, args, state, control, model, **kwargs):
            model.load_state_dict(weights[state.global_step - 1])

    config_class, trainer_class = (
        (trl.RLOOConfig, trl.RLOOTrainer) if case == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    )
    config = config_class(
        output_dir=tmp_path / "theirs",
        max_steps=len(spy.gradients),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **shared,
        **theirs,
    )
    rewards = [lambda completion_ids, **kwargs: low_ids(completion_ids)]
    if "overlong_buffer" in ours:
        rewards.append(get_soft_overlong_punishment(12, 3))
    peer = trainer_class(
        folder, rewards, config, Dataset.from_list(ROWS), processing_class=make_tokenizer(), callbacks=[Follow()]
    )
    peer._generate_single_turn = lambda *args, **kwargs: (
        next(rollouts) if case == "rloo" else (next(rollouts), None, None)
    )
    peer.train()

    assert len(gradients) == len(spy.gradients) >= STEPS
    for actual, expected in zip(spy.gradients, gradients):
        assert relative_error(actual, expected) < 1e-4
    if case != "rloo":  # TRL states RLOO's surrogate over whole sequences, with the same gradient but another value.
        losses = torch.tensor([log["loss"] for log in peer.state.log_history if "loss" in log]).view(STEPS, -1).mean(1)
        assert [log["loss"] for log in trainer.state.log_history] == pytest.approx(losses.tolist(), rel=1e-3, abs=1e-5)
