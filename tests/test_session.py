"""A loop of one's own, against the trainers and against the model's own forward pass."""

import copy
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import trl
from peft import PeftModel
from transformers import AutoModelForCausalLM

from llmrl import GRPOConfig, PPOConfig, Session, Target, UsageError
from llmrl.distributed import replicated
from llmrl.models.network import Network
from tests.tiny import (
    END_OF_TURN,
    EOS,
    ROWS,
    flat_gradient,
    low_ids,
    make_model,
    make_session,
    make_tokenizer,
    own_logprobs,
    relative_error,
    spied_run,
    weights_of,
)

RECIPES = Path(__file__).parents[1] / "recipes"
PROMPTS = [row["prompt"] for row in ROWS]
CHAT = [{"role": "user", "content": "Hello?"}]


def gradient_of(session):
    return flat_gradient(session.model.parameters())


def sampled_targets(session, prompts=PROMPTS[:2], **options):
    episodes = [episode for group in session.sample(prompts, **options) for episode in group]
    return [Target(episode, index % 3 - 1.5) for index, episode in enumerate(episodes)]


@pytest.mark.parametrize(
    "options", [{}, {"use_peft": True}, {"beta": 0.1, "temperature": 0.7, "lr_scheduler_type": "linear"}]
)
def test_the_recipe_gives_the_trainers_weights(tmp_path, monkeypatch, options):
    monkeypatch.syspath_prepend(RECIPES)
    grpo_step = runpy.run_path(RECIPES / "grpo_loop.py")["grpo_step"]
    trainer, _ = spied_run(tmp_path, max_steps=3, shuffle_dataset=False, **options)
    session = make_session(max_steps=3, **options)
    start = weights_of(session.model)
    for step, logged in enumerate(trainer.state.log_history):
        metrics = grpo_step(session, ROWS[2 * step :][:2], lambda _, episode: low_ids([episode.completion_ids])[0])
        assert metrics["reward"] == pytest.approx(logged["reward"])
        assert metrics["learning_rate"] == logged["learning_rate"]
    assert relative_error(weights_of(session.model) - start, weights_of(trainer.model) - start) < 1e-3


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"use_peft": True, "max_tokens_per_batch": 1}])
def test_given_text_gets_the_gradient_of_cross_entropy(family, options):
    session = make_session(model=make_model(family, stop_ids=[EOS]), **options)
    plain, tokenizer = copy.deepcopy(session.model), session.processing_class
    episodes = [session.episode("Say it:", " it"), session.episode(CHAT, "Hello to you.")]
    assert [tokenizer.decode(episode.prompt_ids + episode.completion_ids) for episode in episodes] == [
        "Say it: it<eos>",
        "<bos>u:Hello?<|end|>a:Hello to you.<|end|>",
    ]
    session.forward_backward([Target(episode, 1.0) for episode in episodes])

    count = sum(len(episode.completion_ids) for episode in episodes)
    for episode in episodes:
        ids = torch.tensor([episode.prompt_ids + episode.completion_ids])
        labels = torch.tensor([(-100,) * len(episode.prompt_ids) + episode.completion_ids])
        plain(input_ids=ids, labels=labels, num_items_in_batch=count).loss.backward()
    assert relative_error(gradient_of(session), flat_gradient(plain.parameters())) < 1e-4


def test_a_reply_is_never_merged_into_its_prompt_and_ends_once():
    session = make_session(model=make_model(stop_ids=[EOS]))
    ids = session.processing_class.convert_tokens_to_ids
    assert session.episode("a", "b").completion_ids == (ids("b"), EOS)
    assert session.episode("a", "c<eos>").completion_ids == (ids("c"), EOS)
    assert session.episode(CHAT, "").completion_ids == (END_OF_TURN,)
    assert session.episode([*CHAT, {"role": "assistant", "content": "x"}], "y").completion_ids == (
        ids("y"),
        END_OF_TURN,
    )
    with pytest.raises(UsageError, match="context of 512"):
        session.episode("a", "x" * 600)


@pytest.mark.parametrize(("family", "ending"), [("gptoss", "<|return|>"), ("qwen3", "<|im_end|>")])
def test_a_reply_has_the_templates_own_tokens(family, ending):
    tokenizer = make_tokenizer(template=(Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": ending})
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=2000, stop_ids=[EOS])
    episode = make_session(model=model, tokenizer=tokenizer).episode(CHAT, "Hi.")
    whole = tokenizer.apply_chat_template([*CHAT, *episode.messages], tokenize=False)
    assert tokenizer.decode(episode.prompt_ids + episode.completion_ids) == whole.rstrip()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_calls_add_up_until_a_step(precision):
    session = make_session(precision=precision)
    targets, alone = sampled_targets(session), []
    for part in (targets[:3], targets[3:]):
        session.forward_backward(part)
        alone.append(gradient_of(session))
        session.zero_grad()
    for part in (targets[:3], targets[3:]):
        session.forward_backward(part)
    assert relative_error(gradient_of(session), sum(alone)) < 1e-6
    assert session.optim_step()["grad_norm"] == pytest.approx(float(sum(alone).norm()), rel=1e-4)
    assert not gradient_of(session).any()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_samples_and_scores_follow_steps_and_edits(precision):
    session = make_session(precision=precision, learning_rate=3e-2, model=make_model(initializer_range=0.1))
    tolerance = 1e-5 if precision == "fp32" else 1e-2

    def check(temperature):
        episodes = [target.episode for target in sampled_targets(session, temperature=temperature)]
        expected = torch.cat([own_logprobs(session.model, episode, temperature) for episode in episodes])
        assert relative_error([p for episode in episodes for p in episode.logprobs], expected) < tolerance
        assert relative_error(torch.cat(session.logprobs(episodes)), expected) < tolerance

    session.forward_backward(sampled_targets(session))
    session.optim_step()
    check(1.0)
    session.model.load_state_dict(make_model(seed=5, initializer_range=0.1).state_dict())
    check(0.6)


def assert_scores_as_its_model(session, episode):
    assert relative_error(session.logprobs([episode])[0], own_logprobs(session.model, episode)) < 1e-2


def test_an_edit_before_a_step_that_moves_nothing_is_followed():
    session = make_session(precision="bf16")
    episode = session.episode("a", "yes")
    session.forward_backward([Target(episode, 0)])
    session.model.load_state_dict(make_model(seed=5, initializer_range=0.1).state_dict())
    session.optim_step()
    assert_scores_as_its_model(session, episode)


def test_an_edit_to_a_frozen_weight_reaches_its_rounded_copy():
    session = make_session(precision="bf16", use_peft=True, model=make_model(initializer_range=0.1))
    with torch.no_grad():
        session.model.get_input_embeddings().weight.neg_()
    assert_scores_as_its_model(session, session.episode("a", "yes"))


def test_a_session_follows_the_steps_of_another_on_the_same_model():
    first = make_session(precision="bf16", model=make_model(initializer_range=0.1))
    second, episode = make_session(model=first.model, learning_rate=1e-2), first.episode("a", "yes")
    first.logprobs([episode])
    second.forward_backward([Target(episode, 1)])
    second.optim_step()
    assert_scores_as_its_model(first, episode)


def test_gradients_that_a_model_comes_with_are_dropped():
    model, ids = make_model(), torch.tensor([[7, 8, 9]])
    model(ids, labels=ids).loss.backward()
    assert not gradient_of(make_session(model=model)).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.requires_grad_(False),
        lambda model: model.lm_head.requires_grad_(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.merge_adapter(),
        lambda model: model.merge_and_unload(),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused(change):
    session = make_session(use_peft=True)
    episodes = [session.episode("a", "yes")]
    with session.model.disable_adapter(), pytest.raises(UsageError, match="switched off"):
        session.logprobs(episodes)
    session.logprobs(episodes)
    change(session.model)
    with pytest.raises(UsageError, match=r"make a new one|is merged"):
        session.logprobs(episodes)


def test_each_call_draws_afresh_unless_seeded():
    session = make_session()
    assert session.sample(PROMPTS) != session.sample(PROMPTS)
    assert session.sample(PROMPTS, seed=1) == session.sample(ROWS, seed=1)
    assert session.sample([]) == []


def test_episodes_of_different_temperatures_and_given_text_train_together():
    session = make_session(normalizer="constant", normalizer_length=1)
    episodes = [*session.sample(["a"], temperature=0.5)[0], session.episode("a", "yes"), *session.sample(["a"])[0]]
    advantages = [torch.linspace(-1, 2, episode.num_actions) for episode in episodes]
    plain = copy.deepcopy(session.model)
    session.forward_backward(list(map(Target, episodes, advantages)))
    gains = (own_logprobs(plain, episode, episode.temperature) @ own for episode, own in zip(episodes, advantages))
    (-sum(gains) / len(episodes)).backward()
    assert relative_error(gradient_of(session), flat_gradient(plain.parameters())) < 1e-4


def test_reused_episodes_are_clipped_against_the_weights_that_drew_them():
    session, clipped = make_session(learning_rate=1e-2), []
    targets = sampled_targets(session)
    for _ in range(2):
        clipped.append(session.forward_backward(targets)["clip_ratio/region_mean"])
        session.optim_step()
    assert clipped[0] == 0 < clipped[1]


def test_the_reference_is_the_starting_policy():
    session = make_session(beta=0.1, learning_rate=1e-2)
    start, targets = copy.deepcopy(session.model), sampled_targets(session)
    assert session.forward_backward(targets)["kl"] == pytest.approx(0, abs=1e-8)
    session.optim_step()
    assert session.forward_backward(sampled_targets(session))["kl"] > 0.01
    (reference,) = session.logprobs([targets[0].episode], reference=True)
    assert relative_error(reference, own_logprobs(start, targets[0].episode)) < 1e-5


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_critic_learns_from_returns(critic):
    session = make_session("ppo", critic=critic, cliprange_value=None, learning_rate=0.0)
    episodes = [target.episode for target in sampled_targets(session)]
    session.forward_backward([Target(episode, 1.0) for episode in episodes])
    session.optim_step()
    assert not torch.cat([each.values for each in session.measure(episodes)]).any()
    errors = []
    for _ in range(5):
        errors.append(session.forward_backward([Target(each, 0.0, returns=1.0) for each in episodes])["value_loss"])
        session.optim_step()
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] == 0.5


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: replace(t, advantages=torch.ones(t.episode.num_actions + 1)), "Target 2: advantages has shape"),
        (lambda t: replace(t, advantages=torch.ones(t.episode.num_actions, 1)), "Target 2: advantages has shape"),
        (lambda t: replace(t, old_logprobs=torch.ones(99)), "Target 2: old_logprobs has shape"),
        (lambda t: replace(t, advantages=float("nan")), "Target 2: advantages is not finite"),
        (lambda t: replace(t, advantages=1e300), "Target 2: advantages is not finite"),
        (lambda t: replace(t, advantages=None), "must be a number or a tensor"),
        (lambda t: replace(t, advantages="high"), "must be a number or a tensor"),
        (lambda t: replace(t, returns=1.0), "only a PPOConfig"),
        (lambda t: replace(t, episode=[t.episode]), "flat list of episodes"),
        (lambda t: t.episode, "item 2 is Episode"),
    ],
)
def test_a_bad_target_is_named_and_changes_nothing(spoil, message):
    session = make_session()
    before, targets = weights_of(session.model), sampled_targets(session)
    with pytest.raises(UsageError, match=message):
        session.forward_backward([*targets[:2], spoil(targets[2])])
    with pytest.raises(UsageError, match="no gradients"):
        session.optim_step()
    assert torch.equal(weights_of(session.model), before)


def test_a_step_needs_new_gradients_and_tied_ones_move_nothing():
    session = make_session(weight_decay=0.1)
    targets = sampled_targets(session)
    session.forward_backward(targets)
    session.optim_step()
    before = weights_of(session.model)
    session.forward_backward([])
    with pytest.raises(UsageError, match="no gradients"):
        session.optim_step()
    session.forward_backward([Target(target.episode, 0) for target in targets])
    assert session.optim_step()["updates"] == 0
    assert torch.equal(weights_of(session.model), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_session().sample("Hello"), "in brackets"),
        (lambda: make_session().sample(CHAT), "in brackets"),
        (lambda: make_session().sample(["a", 7]), "row 2"),
        (lambda: make_session().sample(["a"], num_generations=0), "at least 1"),
        (lambda: make_session(skip_long_prompts=True).sample(["a", "x" * 600]), "row 2"),
        (lambda: make_session().logprobs([], reference=True), "beta is 0"),
        (lambda: make_session(lr_scheduler_type="cosine"), "needs max_steps"),
        (lambda: (s := make_session(preset="rloo")).forward_backward(sampled_targets(s)), "kl_in=reward"),
        (lambda: Session(make_model(), {"seed": 1}), "takes llmrl.GRPOConfig"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_a_schedule_does_not_run_past_its_end():
    session = make_session(lr_scheduler_type="cosine", max_steps=1)
    targets = sampled_targets(session)
    session.forward_backward(targets)
    session.optim_step()
    session.forward_backward(targets)
    with pytest.raises(UsageError, match="ended at max_steps=1"):
        session.optim_step()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_sum", [0, 7, 30])
def test_a_failure_inside_a_backward_pass_costs_no_earlier_gradient(monkeypatch, error, failing_sum):
    """It strikes as a bf16 gradient is added to its fp32 master."""
    accumulate, remaining = replicated._accumulate, []

    def failing(master, working):
        if remaining and not remaining.pop():
            raise error
        accumulate(master, working)

    monkeypatch.setattr(replicated, "_accumulate", failing)
    norms = []
    for fails in (False, True):
        session = make_session(precision="bf16", max_tokens_per_batch=60, model=make_model(initializer_range=0.05))
        first, second = sampled_targets(session, PROMPTS[:1]), sampled_targets(session, PROMPTS[1:])
        session.forward_backward(first)
        remaining[:] = [False, *[True] * failing_sum] if fails else []
        try:
            session.forward_backward(second)
        except KeyboardInterrupt:
            session.forward_backward(second)
        assert not remaining
        norms.append(gradient_of(session))
    assert relative_error(*norms) < 0.01


def test_a_step_after_an_interrupted_call_applies_only_the_finished_ones(monkeypatch):
    results = []
    for interrupted in (False, True):
        session = make_session(max_tokens_per_batch=20)
        targets, forward, calls = sampled_targets(session), Network.forward, iter(range(99))
        session.forward_backward(targets[:4])
        if interrupted:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(Network, "forward", lambda *a, f=forward, c=calls, **k: 1 / (1 - next(c)) and f(*a, **k))
                session.forward_backward(targets[4:])
        session.optim_step()
        results.append(weights_of(session.model))
    assert torch.equal(*results)


@pytest.mark.parametrize("config", [GRPOConfig(use_peft=True), PPOConfig()], ids=["lora", "ppo"])
def test_what_it_saves_opens_without_llmrl(tmp_path, model_folder, config):
    session = Session(model_folder, replace(config, learning_rate=1e-2, precision="fp32"))
    episode = session.episode(CHAT, "Hi.")
    session.forward_backward([Target(episode, 1)])
    session.optim_step()
    session.save_model(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(model_folder if config.use_peft else tmp_path)
    model = PeftModel.from_pretrained(model, tmp_path) if config.use_peft else model
    assert relative_error(own_logprobs(model, episode), session.logprobs([episode])[0]) < 1e-5
    assert relative_error(own_logprobs(make_model(), episode), session.logprobs([episode])[0]) > 0.01
