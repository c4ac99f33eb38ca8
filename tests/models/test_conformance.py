"""A sample of scripts/conformance.py."""

import re
import sys
from pathlib import Path

import pytest
import torch

from scripts.conformance import Cell, Passed, run_family
from tests.families import FAMILIES, make_family
from tests.tiny import ROWS, make_session
from tests.vision import SEEING

SAMPLE = {
    "deepseek_v3": (Cell("grpo", "full", "bf16"), "packed"),
    "smolvlm": (Cell("ppo", "LoRA", "fp32"), "packed"),
    "gpt_oss": (Cell("ppo", "full", "fp32"), "packed"),
    "llama4": (Cell("ppo", "LoRA", "fp32"), "packed"),
    "gemma4": (Cell("grpo", "LoRA", "fp32"), "packed"),
    "nemotron_h_omni": (Cell("grpo", "LoRA", "bf16"), "packed"),
}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_cell_passes(family):
    cell, path = SAMPLE[family]
    result = run_family(family, [cell])[cell]
    if not isinstance(result, Passed):
        raise result
    assert result.path == path


def test_the_docs_list_every_family():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert re.findall(r"^\| `(\w+)` \| (?:packed|plain)", page, re.MULTILINE) == [*FAMILIES, *sorted(SEEING)]


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_attention_differs_only_where_its_indexer_ties(family, monkeypatch):
    """With few heads many keys score exactly 0, and `topk` chooses among those by the length of the row."""
    model = make_family(family, index_n_heads=2)
    session, code = make_session(model=model), sys.modules[type(model).__module__]

    def gap():
        episodes = [episode for group in session.sample(ROWS[1:3], num_generations=2, seed=0) for episode in group]
        drawn = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
        return float((drawn - torch.cat(session.logprobs(episodes))).abs().mean())

    assert gap() > 1e-3
    select = code.select_topk_indices
    monkeypatch.setattr(code, "select_topk_indices", lambda *arguments: select(*arguments, deterministic=True))
    assert gap() < 1e-5
