"""The fixtures are runs of `llmrl classic` in format 1. `expected.json` is what the code that saved them did."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pytest
import yaml

from llmrl import classic
from llmrl.cli.classic import ALGORITHMS, _training_parser
from llmrl.errors import UsageError

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1/classic"
KINDS = ["tabular", "categorical", "one-hot", "gaussian", "q-network"]


def expected_of(kind):
    return json.loads((FIXTURES / kind / "expected.json").read_text())


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_format_1_policy_acts_as_it_did(kind, saved_again, tmp_path):
    policy, expected = classic.load_policy(FIXTURES / kind), expected_of(kind)
    if saved_again:
        classic.save_policy(policy, tmp_path)
        policy = classic.load_policy(tmp_path)
    observations = expected["observations"]
    for name, rng in {"greedy": None, "sampled": np.random.default_rng(0)}.items():
        np.testing.assert_allclose([policy.act(each, rng) for each in observations], expected[name], atol=1e-5)
    if kind != "tabular":
        outputs = [policy.predict(policy.spaces.features(each)) for each in observations]
        np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_format_1_run_can_be_repeated_with_its_own_settings(kind):
    command, path = expected_of(kind)["command"], FIXTURES / kind / "config.yaml"
    args = _training_parser(command).parse_args(["--config", str(path)])
    saved = yaml.safe_load(path.read_text())
    settings = {field.name: args[field.name] for field in fields(ALGORITHMS[command].config)}
    config = ALGORITHMS[command].config(**settings)
    assert json.loads(json.dumps(asdict(config))) == {name: saved[name] for name in settings}


def test_a_policy_is_saved_under_the_umask_even_over_a_private_one(tmp_path):
    (tmp_path / "policy.safetensors").touch(0o600)
    before = os.umask(0o027)
    try:
        classic.save_policy(classic.load_policy(FIXTURES / "tabular"), tmp_path, overwrite=True)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}


def test_a_later_format_is_refused(tmp_path):
    classic.save_policy(classic.load_policy(FIXTURES / "tabular"), tmp_path)
    path = tmp_path / "policy.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UsageError, match="newer llmrl"):
        classic.load_policy(tmp_path)


@pytest.mark.parametrize("kind", ["tabular", "gaussian"])
def test_a_format_2_policy_acts_as_it_did(kind):
    policy, expected = classic.load_policy(FIXTURES.parents[1] / "format-2/classic" / kind), expected_of(kind)
    np.testing.assert_allclose([policy.act(each) for each in expected["observations"]], expected["greedy"], atol=1e-5)
