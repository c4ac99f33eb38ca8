"""With pictures, the sampler and the packed pass against the model's own forward pass."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3

from llmrl import RolloutGenerator, Target, UsageError
from llmrl.engines.builtin import engine as builtin
from llmrl.engines.builtin import fused, graphs
from llmrl.envs import Feedback
from llmrl.models.vision import sight
from llmrl.runs.state import Position
from tests.recording import TapeRecorder, interpreted
from tests.tiny import flat_gradient, make_session, make_trainer, relative_error
from tests.vision import PLACEHOLDER, SEEING, asking, make_processor, make_seer, noise, own_logprobs

A, B, WIDE = noise(0), noise(1), noise(2, (120, 50))
# The first three have the same tokens. The last two share a picture and then part.
PROMPTS = [
    asking("Look at all of this, and take your time: ", A, " or ", B, "?"),
    asking("Look at all of this, and take your time: ", B, " or ", A, "?"),
    asking("Look at all of this, and take your time: ", A, " or ", A, "?"),
    asking("No picture."),
    asking(WIDE, "Why?"),
    asking(WIDE, "Who is in ", B, "?"),
]


class Again:
    def reset(self):
        return None

    def on_reply(self, text):
        return Feedback("Again.", reward=len(text) % 3)


def comparable(pairs):
    """The model's own forward pass refuses a placeholder that it has drawn itself."""
    return [(prompt, episode) for prompt, episode in pairs if PLACEHOLDER not in episode.completion_ids[:-1]]


def sampler_error(model, processor, prompts, groups):
    pairs = comparable((prompt, episode) for prompt, group in zip(prompts, groups) for episode in group)
    own = torch.cat([own_logprobs(model, processor, *pair) for pair in pairs])
    return relative_error([logprob for _, episode in pairs for logprob in episode.logprobs], own)


@pytest.mark.parametrize("family", SEEING)
def test_samples_and_gradients_are_the_models_own(tmp_path, family):
    model, processor = make_seer(family), make_processor(family)
    start, rows = copy.deepcopy(model), [{"prompt": prompt} for prompt in PROMPTS]
    options = {"prompts_per_step": len(rows), "num_generations": 2, "max_turns": 2, "max_turn_length": 3}
    options |= {"max_completion_length": 24, "environment_factory": Again, "max_grad_norm": 0.0}
    trainer = make_trainer(tmp_path, model=model, rows=rows, tokenizer=processor, **options)
    # Passes of the engine then end before, inside and after pictures.
    trainer.session.sampler.engine._budget.pass_tokens = 23
    groups = trainer.loop.explore(Position(beta=0.0)).groups
    pairs = comparable((PROMPTS[group.task.row - 1], episode) for group in groups for episode in group.episodes)
    assert len(pairs) >= 9 and all(len(episode.messages) == 3 for _, episode in pairs)

    own = [own_logprobs(start, processor, *pair) for pair in pairs]
    assert relative_error([p for _, episode in pairs for p in episode.logprobs], torch.cat(own)) < 1e-4
    advantages = torch.randn(len(pairs), generator=torch.Generator().manual_seed(0)).tolist()
    (-sum(a * logprobs.sum() for a, logprobs in zip(advantages, own)) / sum(map(len, own))).backward()
    trainer.session.forward_backward([Target(episode, a) for (_, episode), a in zip(pairs, advantages)])
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert not any("vis" in name or "connector" in name or "projector" in name for name in trained)
    assert relative_error(*(flat_gradient(map(each.get_parameter, trained)) for each in (model, start))) < 1e-4

    # The comparison does notice two pictures that have changed places.
    episode = next(episode for prompt, episode in pairs if prompt is PROMPTS[0])
    assert relative_error(episode.logprobs, own_logprobs(start, processor, PROMPTS[1], episode)) > 1e-3


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_episodes_that_give_way_see_their_pictures_again(family):
    model, processor = make_seer(family), make_processor(family)
    model.generation_config.eos_token_id = PLACEHOLDER
    generator = RolloutGenerator(model, processor, precision="fp32", max_cache_tokens=400)
    groups = generator.generate(PROMPTS[:2], num_generations=2, max_completion_length=100)
    assert sampler_error(model, processor, PROMPTS, groups) < 1e-4


@interpreted
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_kernels_and_replayed_steps_of_a_gpu(monkeypatch, family):
    monkeypatch.setattr(graphs, "_SIZES", (4,))
    monkeypatch.setattr(fused, "_PROGRAMS", 1)
    monkeypatch.setattr(builtin, "recorder_for", lambda device: record)
    for check in ("has_kernels", "kernel_agrees", "graphs_agree"):
        monkeypatch.setattr(builtin, check, lambda *_: True)
    model, processor, record = make_seer(family, num_key_value_heads=1), make_processor(family), TapeRecorder()
    generator, prompts = RolloutGenerator(model, processor, precision="fp32"), [PROMPTS[5], asking("Hi"), PROMPTS[4]]
    generator.sampler.engine._budget.rows = 4
    assert sampler_error(model, processor, prompts, generator.generate(prompts, max_completion_length=3)) < 1e-4
    assert record.recordings == 2 and record.replays >= 4


@pytest.mark.parametrize(("kind", "options"), [("grpo", {"use_peft": True}), ("ppo", {"critic": "separate"})])
def test_a_picture_is_encoded_once_for_all_that_read_it(tmp_path, monkeypatch, kind, options):
    encoded, encode = [], sight.encode
    monkeypatch.setattr(sight, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    monkeypatch.setattr(sight, "_CACHE_BYTES", 0)
    rows = [{"prompt": "What?", "image": noise(seed)} for seed in range(5)]
    options |= {"beta": 0.1, "num_iterations": 2, "max_tokens_per_batch": 50, "gradient_checkpointing": True}
    processor = make_processor("smolvlm")
    trainer = make_trainer(tmp_path, kind, model=make_seer(), rows=rows, tokenizer=processor, eval_size=2, **options)
    trainer.train()
    assert len(encoded) == 2 + 2 + 2 and trainer.state.log_history[1]["grad_norm"] > 0
    assert [shown.picture.features for task in trainer.loop.eval_tasks for shown in task.pictures] == [None] * 2
    assert len(trainer.session.networks.policy.sight._recent) == 1


def test_given_replies_and_a_teacher_with_a_tower_of_its_own():
    model, teacher, processor = make_seer(), make_seer(), make_processor("smolvlm")
    teacher.model.connector.modality_projection.proj.weight.data.neg_()
    session = make_session(model=model, tokenizer=processor)
    given = session.episode(PROMPTS[0], "Yes")
    assert processor.decode(given.completion_ids) == "Yes<|end|>"
    assert relative_error(session.logprobs([given])[0], own_logprobs(model, processor, PROMPTS[0], given)) < 1e-4

    session = type(session)(model, session.args, processor, teacher_model=teacher)
    ((episode,),) = session.sample(PROMPTS[:1], num_generations=1, max_completion_length=2)
    expected = own_logprobs(teacher, processor, PROMPTS[0], episode)
    assert (
        relative_error(session.teacher_logprobs([episode])[0], expected)
        < 1e-4
        < relative_error(episode.logprobs, expected)
    )
    # A placeholder that the model draws is a token like any other.
    stray = replace(episode, completion_ids=(PLACEHOLDER, 9), action_offsets=(0, 1))
    assert session.logprobs([stray])[0].isfinite().all()


def test_a_model_that_attends_in_another_way_is_refused(monkeypatch):
    monkeypatch.setattr(modeling_gemma3, "get_block_sequence_ids_for_mask", lambda types, device: types * 0)
    with pytest.raises(UsageError, match="cannot show pictures to gemma3: its tokens attend to later ones"):
        RolloutGenerator(make_seer("gemma3"), make_processor("gemma3")).generate(PROMPTS[:1])


def test_a_model_whose_features_take_another_way_in_is_refused():
    model = make_seer()

    def doubled(module, positional, named):
        return None if "layout" in named else (positional, named | {"inputs_embeds": named["inputs_embeds"] * 2})

    def with_pixels(module, positional, named):
        module.hook = (
            module.text_model.register_forward_pre_hook(doubled, with_kwargs=True)
            if named.get("pixel_values") is not None
            else None
        )

    model.model.register_forward_pre_hook(with_pixels, with_kwargs=True)
    model.model.register_forward_hook(lambda module, *_: module.hook and module.hook.remove(), always_call=True)
    with pytest.raises(UsageError, match="cannot show pictures to smolvlm: a packed forward pass differs"):
        RolloutGenerator(model, make_processor("smolvlm"), precision="fp32").generate(PROMPTS[:1])
