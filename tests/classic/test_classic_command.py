import os
import subprocess
import sys
from dataclasses import fields

import pytest

from llmrl import classic
from llmrl.classic.states import grid_of
from llmrl.cli import main
from llmrl.cli.classic import ALGORITHMS, _training_parser


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or the command's own setting would outlive the test

    def run(command, status=0):
        assert main(["classic", *command.split()]) == status
        captured = capsys.readouterr()
        return (captured.err if status else captured.out).splitlines()

    return run


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.long
def test_every_algorithm_runs_and_its_saved_policy_scores_the_same(run, tmp_path, name):
    short = {"episodes": 20, "total_steps": 50, "learning_starts": 0, "rollout_steps": 8, "gradient_steps": 1}
    flags = [f"--{f.name} {short[f.name]}" for f in fields(ALGORITHMS[name].config) if f.name in short]
    trained = run(f"{name} --env random-walk --max_episode_steps 30 --output_dir out {' '.join(flags)}")
    sample = "--sample" if ALGORITHMS[name].predicts else ""
    assert run(f"evaluate out --env random-walk --max_episode_steps 30 {sample}") == trained[-1:]
    assert (tmp_path / "out/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_setting_has_help(name):
    helps = {action.dest: action.help for action in _training_parser(name)._actions}
    assert [field.name for field in fields(ALGORITHMS[name].config) if not helps[field.name]] == []


def test_planning_then_evaluating_that_policy(run, tmp_path):
    assert "start value: 0.542026" in run("value-iteration --env FrozenLake-v1")
    folder = "runs/classic/value-iteration-FrozenLake-v1-0"
    assert (tmp_path / folder / "grid.png").exists()
    assert "start value: 0.542026" in run(f"policy-evaluation --env FrozenLake-v1 --policy {folder}")


def test_gridworld_is_undiscounted_and_the_run_says_so(run, tmp_path):
    run("policy-evaluation --env gridworld --output_dir out")
    header, _, second = (tmp_path / "out/values.csv").read_text().splitlines()[:3]
    assert header == "state,row,column,value"
    assert [float(cell) for cell in second.split(",")] == pytest.approx([1, 0, 1, -14])
    assert "gamma: 1.0" in (tmp_path / "out/config.yaml").read_text()


def test_a_closed_pipe_loses_only_the_text(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        assert main(["classic", "value-iteration", "--env", "gridworld", "--output_dir", str(tmp_path)]) == 0
    assert (tmp_path / "config.yaml").exists()


def test_a_run_can_be_repeated_but_is_not_replaced_unasked(run, tmp_path):
    run("sarsa --env gridworld --env_kwargs.size 3 --episodes 30 --seed 3 --output_dir a --overwrite")
    run("sarsa --config a/config.yaml --output_dir b")
    assert (tmp_path / "a/values.csv").read_text() == (tmp_path / "b/values.csv").read_text()
    assert "--overwrite" in run("sarsa --config a/config.yaml --output_dir b", status=2)[0]
    said = run("grpo --env CartPole-v1 --total_steps 1 --eval_episodes 1 --output_dir b --overwrite")
    assert any(line.startswith("last update: kl ") for line in said)
    assert (tmp_path / "b/updates.csv").read_text().startswith("step,kl,clip_fraction,entropy\n")
    assert not (tmp_path / "b/grid.png").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ppo --env Nothing-v0", "cannot make the environment"),
        ("sarsa --env FrozenLake-v1 --env_kwargs.colour red", "colour"),
        ("ppo --env CartPole-v1 --gamma 2", "gamma must be"),
        ("ppo --env CartPole-v1 --seed -1", "seed must be"),
        ("evaluate nowhere --env CartPole-v1", "cannot load a policy"),
        ("sarsa --env gridworld --output_dir file/out", "cannot write"),
    ],
)
def test_errors_are_one_line(run, tmp_path, command, message):
    (tmp_path / "file").touch()
    [line] = run(command, status=2)
    assert message in line


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1", "gridworld"])
def test_arrows_point_where_actions_lead(name):
    env = classic.make_env(name, **({"is_slippery": False} if name == "FrozenLake-v1" else {}))
    grid, mdp = grid_of(env), classic.MDP.from_env(env)
    state = 2 * grid.shape[1] + 2 if name == "FrozenLake-v1" else grid.shape[1] + 1
    reached = [mdp.next_states[mdp.pairs == state * 4 + action][0] for action in range(4)]
    assert reached == [state + down * grid.shape[1] + right for down, right in grid.moves]


@pytest.mark.long
def test_heavy_libraries_load_only_when_needed():
    script = """
import contextlib, sys
from llmrl import classic
from llmrl.cli import main
for arguments in (["--help"], ["ppo", "--help"], ["ppo", "--env", "CartPole-v1", "--gama", "1"]):
    with contextlib.suppress(SystemExit):
        main(["classic", *arguments])
assert not {"torch", "gymnasium", "numpy"} & set(sys.modules)
from llmrl.classic import *
assert "transformers" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
