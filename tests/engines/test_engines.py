import random
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare

from llmrl import RolloutGenerator, UsageError
from llmrl.engines.builtin.portable import PortableLayout
from llmrl.engines.drawing import draw
from llmrl.engines.plain import PlainEngine
from llmrl.engines.protocol import Request, Sampling
from llmrl.models.attention.interface import Scoring
from tests.tiny import (
    END_OF_TURN,
    EOS,
    HYBRID,
    PACKED,
    PLAIN,
    make_episode,
    make_model,
    make_tokenizer,
    own_distributions,
    own_logprobs,
    relative_error,
)

PROMPTS = ["x", "One shared start, then this", "One shared start, then that and more", "One shared start, then this"]
ROOTED_PROMPTS = ["Worked examples go here. " * 8 + end for end in ("a", "b, and more", "cc", "d" * 40)]
FEW_STOPS = [EOS, *range(250, 262)]


def generator_for(model, tokenizer=None, **options):
    return RolloutGenerator(model, tokenizer or make_tokenizer(), precision="fp32", **options)


def sample(generator, prompts=PROMPTS, **options):
    groups = generator.generate(prompts, **{"num_generations": 3, "max_completion_length": 40, **options})
    return [episode for group in groups for episode in group]


def sampler_error(model, episodes, temperature=1.0):
    expected = torch.cat([own_logprobs(model, episode, temperature) for episode in episodes])
    return relative_error([logprob for episode in episodes for logprob in episode.logprobs], expected)


def ids_of(episodes):
    return [episode.completion_ids for episode in episodes]


def converse(engine):
    """Each episode's ids and log-probabilities, over turns between which it waits some steps for a tool."""
    draw = random.Random(0)
    texts = {key: (9, 8, 7)[: 1 + key % 3] for key in range(9)}
    # Episode 0 pauses with a page exactly full.
    turns = {key: [32 if key == 0 else draw.randrange(1, 9), 3, 2][: 3 - key % 2] for key in texts}
    logprobs, waits = {key: [] for key in texts}, dict.fromkeys(texts, 0)
    with closing(engine.start(Sampling(1.0, 0, 1.0, frozenset(), (), str))) as rollout:
        while waits or rollout.busy:
            for key in [key for key, steps in waits.items() if steps <= 0]:
                del waits[key]
                if turns[key]:
                    rollout.submit(Request(key, texts[key], turns[key].pop(0), len(texts[key]) + key, 60))
                else:
                    rollout.release(key)
            waits = {key: steps - 1 for key, steps in waits.items()}
            for reply in rollout.step() if rollout.busy else ():
                texts[reply.key] += reply.ids + tuple(range(20, 20 + reply.key % 4))
                logprobs[reply.key] += reply.logprobs
                waits[reply.key] = (3, 0, 30, 7)[reply.key % 4]
    return texts, [logprob for each in logprobs.values() for logprob in each]


def forwarded_tokens(model):
    """A list that gets the number of tokens of each forward pass, in the model or any copy made from now on."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: counts.append(inputs[0].numel()))
    return counts


def counting(model, **options):
    """A generator that has made its start-up checks, and the tokens of its passes from then on."""
    counts = forwarded_tokens(model)
    generator = generator_for(model, **options)
    sample(generator, ["x"], max_completion_length=1)
    counts.clear()
    return generator, counts


@pytest.mark.parametrize("family", PACKED | HYBRID | PLAIN)
def test_logprobs_match_own_forward_pass(family):
    model = make_model(family, stop_ids=FEW_STOPS)
    generator = generator_for(model)
    assert isinstance(generator.sampler.engine, PlainEngine) == (family in PLAIN)
    episodes = sample(generator)
    assert len({episode.num_actions for episode in episodes}) > 3
    assert sampler_error(model, episodes) < 1e-4


@pytest.mark.parametrize(("method", "removed"), [("in_window", lambda *_: True), ("cap", lambda _, scores: scores)])
def test_comparison_notices_a_missing_feature(monkeypatch, method, removed):
    model = make_model("gemma2")
    generator = generator_for(model)
    monkeypatch.setattr(Scoring, method, removed)
    assert sampler_error(model, sample(generator, ["x"], num_generations=12)) > 1e-2


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_temperature_applies_and_generation_config_does_not(family, temperature):
    model = make_model(family)
    blank = sample(generator_for(model), temperature=temperature)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0, suppress_tokens=list(range(100)))
    assert sample(generator_for(model), temperature=temperature) == blank
    assert sampler_error(model, blank, temperature) < 1e-4


@pytest.mark.parametrize("family", ["gemma2", "lfm2", "bloom"])
@pytest.mark.parametrize(("budget", "page_size"), [(1, 64), (200, 64), (200, 4)])
def test_memory_budget_changes_no_sample(monkeypatch, family, budget, page_size):
    monkeypatch.setattr(PortableLayout, "page_size", lambda dtype: page_size)
    monkeypatch.setattr("llmrl.engines.builtin.scheduler._HEADROOM", 0)
    model = make_model(family, stop_ids=FEW_STOPS)
    roomy, tight = (sample(generator_for(model, max_cache_tokens=tokens)) for tokens in (None, budget))
    assert [episode.completion_ids for episode in tight] == [episode.completion_ids for episode in roomy]
    assert sampler_error(model, tight) < 1e-4


def test_seed_decides_samples_and_equal_prompts_get_their_own():
    generator = generator_for(make_model(stop_ids=[EOS]))
    episodes = sample(generator, seed=1)
    assert episodes == sample(generator, seed=1) != sample(generator, seed=2)
    assert len({episode.completion_ids for episode in episodes}) == len(episodes)


def distinct_prefixes(episodes):
    """How many there are within the prompts, and from a prompt's last token on."""
    prefilled = {episode.prompt_ids[:end] for episode in episodes for end in range(1, len(episode.prompt_ids))}
    decoded = {(each.prompt_ids, each.completion_ids[:end]) for each in episodes for end in range(each.num_actions)}
    return len(prefilled), len(decoded)


@pytest.mark.parametrize("temperature", [1.0, 0.2])
def test_each_distinct_prefix_is_computed_once_and_finished_rows_leave(temperature):
    model = make_model()
    generator, counts = counting(model)
    episodes = sample(generator, temperature=temperature, num_generations=6)
    assert sum(counts) == sum(distinct_prefixes(episodes))
    assert sampler_error(model, episodes, temperature) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("budget", [None, 400])
def test_a_start_that_all_prompts_share_is_computed_once_however_they_are_admitted(family, budget):
    model = make_model(family, stop_ids=FEW_STOPS)
    generator, counts = counting(model, max_cache_tokens=budget)
    episodes = sample(generator, ROOTED_PROMPTS)
    prefilled, decoded = distinct_prefixes(episodes)
    # Siblings share a row only while they are in the same step.
    assert decoded <= sum(counts) - prefilled <= (sum(each.num_actions for each in episodes) if budget else decoded)
    assert sampler_error(model, episodes) < 1e-4


def test_late_requests_need_not_start_as_the_first_ones_did():
    model, root, replies = make_model("gemma2"), tuple(range(10, 210)), []
    prompts = [(*root, n, 5) for n in range(5)] + [root[:50], (7,), root, (*root, 3)]
    with closing(generator_for(model).sampler.engine.start(Sampling(1.0, 0, 1.0, frozenset(), (), str))) as rollout:
        for key, prompt in enumerate(prompts):
            rollout.submit(Request(key, prompt, 6, seed=key, max_length=220))
            replies += rollout.step() if key == 3 else []
        while rollout.busy:
            replies += rollout.step()
    assert len(replies) == len(prompts)
    for reply in replies:
        assert relative_error(reply.logprobs, own_logprobs(model, make_episode(prompts[reply.key], reply.ids))) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"lora_bias": True}, {"target_modules": r".*(v_proj|c_fc|lm_head)"}]
)
def test_adapters_reach_the_sampler(family, options):
    adapter = LoraConfig(**{"target_modules": "all-linear", "lora_alpha": 3, "init_lora_weights": False, **options})
    model = get_peft_model(make_model(family), adapter).eval()
    assert sampler_error(model, sample(generator_for(model))) < 1e-4


def test_waiting_rows_join_as_others_finish(monkeypatch):
    monkeypatch.setattr(PortableLayout, "page_size", lambda dtype: 64)
    generator, counts = counting(make_model(), max_cache_tokens=4 * 64)
    sample(generator, list("abcdefghijklmnopqrstuvwxyz"), num_generations=1)
    assert counts[0] == 4
    assert counts == sorted(counts, reverse=True)


def test_continued_episodes_keep_their_cache():
    model = make_model("gemma2")
    generator, counts = counting(model)
    engine, texts = generator.sampler.engine, {key: (9, 8, key) for key in range(6)}
    offsets, logprobs = ({key: [] for key in texts} for _ in range(2))
    with closing(engine.start(Sampling(1.0, 0, 1.0, frozenset(), (), str))) as rollout:
        for key in texts:
            rollout.submit(Request(key, texts[key], 2 + key, seed=key, max_length=200))
        while rollout.busy:
            for reply in rollout.step():
                key = reply.key
                offsets[key] += range(len(texts[key]) - 3, len(texts[key]) - 3 + len(reply.ids))
                logprobs[key] += reply.logprobs
                texts[key] += reply.ids
                if len(offsets[key]) == 3 * (2 + key):
                    rollout.release(key)
                else:
                    texts[key] += tuple(range(20, 20 + 7 * key))
                    rollout.submit(Request(key, texts[key], 2 + key, seed=len(texts[key]), max_length=200))
    assert sum(counts) == 2 + sum(len(text) - 3 for text in texts.values())
    for key, text in texts.items():
        assert relative_error(logprobs[key], own_logprobs(model, make_episode(text[:3], text[3:], offsets[key]))) < 1e-4


def test_greedy_takes_the_likeliest_token():
    model = make_model()
    for episode in sample(generator_for(model), temperature=0, num_generations=1):
        assert tuple(own_distributions(model, episode).argmax(-1).tolist()) == episode.completion_ids


def test_draws_fit_the_models_distribution():
    model = make_model()
    episodes = sample(generator_for(model), ["x"], num_generations=6000, max_completion_length=1, temperature=1.5)
    expected = own_distributions(model, episodes[0], 1.5)[0].exp().detach().double() * len(episodes)
    observed = torch.bincount(
        torch.tensor([episode.completion_ids[0] for episode in episodes]), minlength=len(expected)
    )
    common = expected >= 5
    observed, expected = (torch.cat([counts[common], counts[~common].sum()[None]]) for counts in (observed, expected))
    assert chisquare(observed, expected * observed.sum() / expected.sum()).pvalue > 0.01
    flatter = expected**0.75
    assert chisquare(observed, flatter * observed.sum() / flatter.sum()).pvalue < 1e-4


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(0, 1.0, {1, 2, 3}), (2, 1.0, {1, 3}), (0, 0.55, {3}), (0, 0.7, {1, 3})]
)
def test_only_kept_tokens_are_drawn(top_k, top_p, kept):
    probabilities = torch.tensor([0.0, 0.3, 0.1, 0.6, 0.0])
    uniforms = torch.linspace(0, 1, 101)
    tokens, logprobs = draw(
        probabilities.log().expand(101, -1), uniforms, Sampling(1.0, top_k, top_p, frozenset(), (), str)
    )
    assert set(tokens.tolist()) == kept
    assert torch.allclose(logprobs.exp(), probabilities[tokens] / probabilities[list(kept)].sum())


@pytest.mark.parametrize("pad", ["<eos>", None])
def test_every_kind_of_stop_token_ends_a_reply(pad):
    generator = generator_for(make_model(stop_ids=[7], initializer_range=0.02), make_tokenizer(pad=pad))
    episodes = sample(generator, ["a<eos>b"], num_generations=60, max_completion_length=60)
    stops = {EOS, END_OF_TURN, 7}
    assert {episode.completion_ids[-1] for episode in episodes if not episode.truncated} == stops
    for episode in episodes:
        assert not stops & set(episode.completion_ids[:-1])
        assert episode.truncated == (episode.completion_ids[-1] not in stops)
        assert episode.num_actions == len(episode.completion_ids)


def test_a_stop_exactly_at_the_limit_is_finished():
    episodes = sample(generator_for(make_model()), num_generations=30, max_completion_length=1)
    assert {episode.finish for episode in episodes} == {"stop", "length"}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_stop_strings_span_tokens(family):
    generator = generator_for(make_model(family, stop_ids=[EOS]))
    free = sample(generator, num_generations=8)
    letters = (episode.text[n : n + 2] for episode in free for n in range(len(episode.text) - 1))
    stop = next(pair for pair in letters if pair.isascii() and pair.isalnum() and pair != "ab")
    stopped = sample(generator, num_generations=8, stop_strings=[stop])
    assert stopped != free
    for whole, cut in zip(free, stopped):
        head, found, _ = whole.text.partition(stop)
        assert cut.text == head + found
        assert cut.finish == ("stop" if found else whole.finish)


@pytest.mark.parametrize("stop", ["é", " b", "a\n", "語"])
def test_a_stop_string_is_seen_at_the_token_that_completes_it(stop):
    tokenizer = make_tokenizer()
    sampling, ids = Sampling(1.0, 0, 1.0, frozenset(), (stop,), tokenizer.decode), tokenizer.encode("zz" + stop)
    assert [sampling.finish(ids[:end], 99) for end in range(1, len(ids) + 1)] == [None] * (len(ids) - 1) + ["stop"]
    assert sampling.may_stop(ids[-1]) and not sampling.may_stop(ids[0])


def test_sync_weights_reaches_the_engine():
    model = make_model()
    generator = generator_for(model)
    sample(generator)
    model.load_state_dict(make_model(seed=5).state_dict())
    generator.sync_weights()
    assert sampler_error(model, sample(generator)) < 1e-4


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "brackets"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a", ""], {}, "row 2"),
        (["a" * 500], {}, "500 tokens.*context of 512"),
    ],
)
def test_bad_requests(prompts, options, message):
    with pytest.raises(UsageError, match=message):
        sample(generator_for(make_model()), prompts, **options)
