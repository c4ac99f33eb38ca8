"""Flex attention as far as a CPU runs it: the traced mask and score functions, and the lists of blocks."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as torch_flex

from llmrl.models.attention import choice as attention_choice
from llmrl.models.attention import flex as flex_attention
from llmrl.models.attention.flex import BLOCK, FlexLayout
from llmrl.models.attention.interface import Scoring
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.network import Network
from llmrl.packing import build_tree
from tests.models.test_network import errors
from tests.tiny import make_model, relative_error, spied_run

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def traced():
    counter = CompileCounterWithBackend("aot_eager")
    return counter, torch.compile(flex_attention._attend, fullgraph=True, dynamic=False, backend=counter)


@pytest.fixture
def compiles(monkeypatch, traced):
    """Runs torch's unfused reference of the kernel, which has a backward pass on any device, and counts compiles."""
    counter, kernel = traced
    monkeypatch.setattr(flex_attention, "_kernel", lambda: kernel)
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention_choice, "_FLEX_DEVICES", ("cpu",))
    return counter


def random_tree(seed, longest):
    draw = random.Random(seed)
    sequences = [(0,) * longest]
    for branch in range(1, 6):
        sequences.append(draw.choice(sequences)[: draw.randrange(longest)] + (branch,) * draw.randrange(1, longest))
    return build_tree(sequences)[1]


def test_windows_caps_and_grouped_heads_match_own_forward_pass(compiles):
    model = make_model("gemma2")
    network = Network.of(model, torch.float32)
    network.layout_class = FlexLayout
    network.checkpoint_layers()
    assert max(errors(model, network)) < 1e-4


def test_all_lengths_share_one_compile(compiles):
    before = compiles.frame_count
    for longest in (3, 40, 100, 200):
        tree = random_tree(longest, longest)
        states = [torch.randn(2, len(tree.ends), *dims) for dims in ((3, 8), (8,), (4,))]
        flex, tiled = (each(tree, CPU).attend(0, *states, Scoring(0.3, 30, 1.5)) for each in (FlexLayout, TreeLayout))
        assert relative_error(flex, tiled) < 1e-5
    assert compiles.frame_count == before + 1


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("seed", range(4))
def test_blocks_given_to_the_kernel_cover_the_tree(monkeypatch, window, seed):
    """The reference ignores these lists. The fused kernel skips unlisted blocks, and does not mask whole ones."""
    calls = []
    monkeypatch.setattr(flex_attention, "_kernel", lambda: flex_attention._attend)
    monkeypatch.setattr(flex_attention, "flex_attention", lambda *given, **_: calls.append(given) or given[0])
    tree = random_tree(seed, 600)
    states = torch.zeros(1, len(tree.ends), 1)
    FlexLayout(tree, CPU).attend(0, states[..., None], states, states, Scoring(1.0, window, None))
    mask = calls[0][4]
    places = torch.arange(mask.seq_lengths[0])
    blocks = mask.mask_mod(0, 0, places[:, None], places).view(-1, BLOCK, len(places) // BLOCK, BLOCK)
    some, every = blocks.any(3).any(1), blocks.all(3).all(1)

    def grid(name):
        counts, columns = (getattr(mask, f"{name}_{part}")[0, 0] for part in ("num_blocks", "indices"))
        return torch.zeros_like(some).scatter(1, columns.long(), torch.arange(len(columns)) < counts[:, None])

    partly, wholly = grid("kv"), grid("full_kv")
    assert torch.equal(wholly, every)
    assert torch.equal(partly & some, some & ~every)
    assert not (partly & wholly).any()
    assert window or torch.equal(partly | wholly, some)
    assert torch.equal(grid("q"), partly.T)
    assert torch.equal(grid("full_q"), wholly.T)


def test_a_trainer_that_passes_the_check_uses_flex_in_every_network(compiles, tmp_path, monkeypatch):
    options = {"kind": "ppo", "critic": "separate", "beta": 0.1}
    trainer, flex = spied_run(tmp_path / "flex", **options)
    assert {network.layout_class for network in vars(trainer.session.networks).values() if network} == {FlexLayout}
    monkeypatch.undo()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert relative_error(flex.gradients[0], spied_run(tmp_path / "tiled", **options)[1].gradients[0]) < 1e-4


class WrongGradient(TreeLayout):
    def attend(self, layer, query, key, value, scoring):
        return super().attend(layer, query, (key + key.detach()) / 2, value, scoring)


class NoWindow(TreeLayout):
    def attend(self, layer, query, key, value, scoring):
        return super().attend(layer, query, key, value, scoring._replace(window=None))


@pytest.mark.parametrize(
    ("layout", "reason"), [(WrongGradient, "differ"), (NoWindow, "differ"), (FlexLayout, "backward on CPU")]
)
def test_the_portable_path_takes_over(monkeypatch, tmp_path, caplog, layout, reason):
    monkeypatch.setattr(attention_choice, "_FLEX_DEVICES", ("cpu",))
    monkeypatch.setattr(attention_choice, "FlexLayout", layout)
    monkeypatch.setattr(flex_attention, "_kernel", lambda: flex_attention._attend)
    trainer, spy = spied_run(tmp_path, model=make_model("mistral", sliding_window=4096))
    assert trainer.session.networks.policy.layout_class is TreeLayout
    assert spy.gradients[0].any()
    assert "Not using flex attention" in caplog.text
    assert reason in caplog.text
