"""The Triton kernels for training, in Triton's interpreter, and compiled for GPUs that are not here."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from llmrl.models.attention import choice, fused
from llmrl.models.attention.fused import FusedTreeLayout
from llmrl.models.attention.interface import Scoring
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.network import Network
from llmrl.models.probe import AttentionKind, CacheShape
from llmrl.packing import build_tree
from tests.models.test_network import errors
from tests.recording import interpreted
from tests.tiny import make_model, make_session, relative_error, spied_run

CPU = torch.device("cpu")
KINDS = {
    "plain": AttentionKind(CacheShape(1, 16, 16), 1, Scoring(0.3, None, None)),
    "window, cap and odd sizes": AttentionKind(CacheShape(2, 24, 12), 2, Scoring(0.3, 20, 1.5)),
    "chunks": AttentionKind(CacheShape(1, 16, 16), 1, Scoring(0.3, 25, None, is_chunked=True)),
    "sinks": AttentionKind(CacheShape(2, 16, 16), 2, Scoring(0.3, None, None), has_sinks=True),
}


@interpreted
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_outputs_and_gradients_equal_the_portable_paths(kind):
    layouts = FusedTreeLayout, TreeLayout
    for pair in zip(*(choice.outputs_and_gradients(each, kind, torch.float32, CPU) for each in layouts), strict=True):
        assert relative_error(*pair) < 1e-5


@interpreted
def test_a_recomputed_model_matches_its_own_forward_pass(monkeypatch):
    # The interpreter's time goes by the number of blocks.
    monkeypatch.setitem(fused._TILINGS, 1024, (128, 1))
    model = make_model("gemma2", num_attention_heads=2, num_key_value_heads=1)
    network = Network.of(model, torch.float32)
    network.layout_class = FusedTreeLayout
    network.checkpoint_layers()
    assert max(errors(model, network)) < 1e-4


@pytest.mark.parametrize(("window", "is_chunked"), [(None, False), (5, False), (100, False), (40, True)])
@pytest.mark.parametrize("seed", range(4))
def test_the_listed_blocks_cover_the_tree(window, is_chunked, seed):
    draw, sequences, scoring = random.Random(seed), [(0,) * 200], Scoring(1.0, window, None, is_chunked=is_chunked)
    for branch in range(1, 6):
        sequences.append(draw.choice(sequences)[: draw.randrange(200)] + (branch,) * draw.randrange(1, 200))
    keys_met, queries_met, ends, positions = fused._Blocks.of(build_tree(sequences)[1], scoring, 16)
    keys = torch.arange(len(ends))
    visible = (keys <= keys[:, None]) & (keys[:, None] < ends) & scoring.in_window(positions[:, None], positions)
    needed = visible.view(len(keys_met), 16, -1, 16).any(3).any(1)

    def grid(lists):
        return torch.zeros_like(needed).scatter(1, lists[:, 1:].long(), torch.arange(len(lists)) < lists[:, :1])

    assert torch.equal(grid(keys_met) & needed if window else grid(keys_met), needed)
    assert torch.equal(grid(queries_met), grid(keys_met).T)


def test_a_session_that_passes_the_check_uses_the_kernels_in_every_network(monkeypatch):
    class Faithful(TreeLayout):
        pass

    monkeypatch.setattr(choice, "has_kernels", lambda device: True)
    monkeypatch.setattr(choice, "FusedTreeLayout", Faithful)
    networks = make_session("ppo", critic="separate", beta=0.1).networks
    assert {network.layout_class for network in vars(networks).values() if network} == {Faithful}


class WrongGradient(TreeLayout):
    def attend(self, layer, query, key, value, scoring):
        return super().attend(layer, query, (key + key.detach()) / 2, value, scoring)


class NoWindow(TreeLayout):
    def attend(self, layer, query, key, value, scoring):
        return super().attend(layer, query, key, value, scoring._replace(window=None))


class NoCompiler(TreeLayout):
    def attend(self, *arguments):
        raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("layout", "reason"), [(WrongGradient, "differ"), (NoWindow, "differ"), (NoCompiler, "C compiler")]
)
def test_the_portable_path_takes_over(monkeypatch, tmp_path, caplog, layout, reason):
    monkeypatch.setattr(choice, "has_kernels", lambda device: True)
    monkeypatch.setattr(choice, "FusedTreeLayout", layout)
    trainer, spy = spied_run(tmp_path, model=make_model("mistral", sliding_window=4096))
    assert trainer.session.networks.policy.layout_class is TreeLayout
    assert spy.gradients[0].any()
    assert "Not using the fused kernels for training" in caplog.text
    assert reason in caplog.text


def test_wide_heads_fit_the_card_with_the_least_shared_memory():
    pytest.importorskip("triton")
    script = Path(__file__).parents[2] / "scripts/compile_kernels.py"
    command = [sys.executable, script, "--architectures", "89", "--head-sizes", "256"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert all(kernel in finished.stdout for kernel in ("forward", "query_backward", "key_backward", "attend"))
