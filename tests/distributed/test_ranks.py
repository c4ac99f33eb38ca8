"""Real gloo processes, started by `accelerate launch` with the shipped configs."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmrl import UsageError
from llmrl.distributed import ranks
from llmrl.distributed.ranks import Ranks
from llmrl.runs.export import export
from llmrl.runs.files import find_damage, read_manifest
from tests.distributed import from_folders, ranked_runs, short_of_memory
from tests.models.test_origin import tensors_in
from tests.tiny import VOCABULARY, read_log, relative_error, weights_of

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
PARALLELISM = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(config, scenario, folder, nodes=1):
    """The exit codes and the output. Each node is a launcher of its own, on loopback."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"recipes/accelerate/{config}.yaml"]
    command += ["--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    logs = [folder.parent / f"{folder.name}-{node}.log" for node in range(nodes)]
    launchers = []
    for node, log in enumerate(logs):
        with log.open("w") as output:
            arguments = ["--machine_rank", str(node), "-m", ranked_runs.__name__, scenario, folder]
            launchers.append(
                subprocess.Popen([*command, *arguments], cwd=ROOT, env=environment, stdout=output, stderr=output)
            )
    try:
        return [launcher.wait(timeout=400) for launcher in launchers], "".join(log.read_text() for log in logs)
    finally:
        for launcher in launchers:
            launcher.terminate()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        from_folders.write_models(folder / "models")
        ranked_runs.equivalence(folder)
        unbroken = ranked_runs.resume(folder / "unbroken")
    return torch.load(folder / "results.pt") | {"folder": folder, "unbroken": unbroken}


def launched(config, alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp(config)
    (folder / "models").symlink_to(alone["folder"] / "models")
    from_folders.hand_over(alone["folder"] / "folders", folder / "folders")
    shutil.copytree(alone["folder"] / "written", folder / "inherited")
    codes, output = launch(config, "equivalence", folder)
    assert codes == [0], output
    return torch.load(folder / "results.pt") | {"folder": folder, "sharded": config == "fsdp2"}


@pytest.fixture(scope="module")
def ddp(alone, tmp_path_factory):
    return launched("ddp", alone, tmp_path_factory)


@pytest.fixture(scope="module")
def fsdp2(alone, tmp_path_factory):
    return launched("fsdp2", alone, tmp_path_factory)


@pytest.fixture(params=["ddp", "fsdp2"])
def ranked(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("case", ranked_runs.CASES)
def test_two_ranks_equal_one(alone, ranked, case):
    assert ranked[case]["samples"] == alone[case]["samples"]
    assert len(ranked[case]["gradients"]) == len(alone[case]["gradients"]) >= 2
    assert max(map(relative_error, ranked[case]["gradients"], alone[case]["gradients"])) < 1e-4
    assert relative_error(ranked[case]["model"], alone[case]["model"]) < 1e-4
    assert [step["mine"] for step in read_log(ranked["folder"] / case)] == [1, 1]


@pytest.mark.parametrize("case", ["session", "session-lora"])
def test_a_loop_of_ones_own_on_two_ranks_equals_one(alone, ranked, case):
    assert ranked[case]["samples"] == alone[case]["samples"]
    assert max(relative_error(ranked[case][name], alone[case][name]) for name in ("norms", "model", "scores")) < 1e-4
    causes = [refusal.partition(".")[0] for refusal in ranked[case]["refusals"]]
    assert causes == ["The ranks gave different prompts", "The ranks gave different advantages"]


def test_ranks_start_from_rank_0_or_are_refused(alone, ranked):
    first, second = ranked["unequal"]["weights"]
    assert torch.equal(first, second) and relative_error(first, alone["unequal"]["weights"][0]) < 1e-4
    causes = [refusal.partition(" is not the same")[0].split()[-1] for refusal in ranked["unequal"]["refusals"]]
    assert causes == ["base_model.model.model.embed_tokens.weight", "seed", "train_dataset"]


def test_an_edit_on_rank_0_and_its_random_rows_reach_the_others(alone, ranked):
    assert relative_error(ranked["unequal"]["edited"], alone["unequal"]["edited"]) < 1e-5
    assert ranked["unequal"]["own prompts"] == [True, True]


def test_an_exception_on_one_rank_leaves_a_whole_model_and_a_checkpoint(alone, ranked):
    assert relative_error(ranked["raised"], alone["raised"]) < 1e-4
    assert (ranked["folder"] / "raised/checkpoint-2").is_dir()


def test_running_out_of_memory_is_survived_with_the_same_results(ranked):
    cases = short_of_memory.SHARDED_CASES if ranked["sharded"] else short_of_memory.REPLICATED_CASES
    cases = short_of_memory.CASES | cases
    for case, (_, shortage, options) in cases.items():
        actual, expected = ranked["short of memory"][case], short_of_memory.with_plenty(**options)
        assert actual["strikes"] == len(shortage.calls), case
        assert max(relative_error(actual[name], expected[name]) for name in ("gradient", "loss", "scores")) < 1e-4, case
        first, second = actual["budgets"]
        # After a failed trial, a shorter one is measured.
        assert first == second and (first == 1280 if case == "trial pass" else first <= 30), case


def test_an_episode_that_never_fits_is_an_error_on_every_rank(ranked):
    result, expected = ranked["short of memory"]["never enough"], short_of_memory.with_plenty(**short_of_memory.PLAIN)
    first, second = result["messages"]
    assert first == second and "on rank 1" in first and "Lower max_completion_length" in first
    assert relative_error(result["scores"], expected["scores"]) < 1e-4


def test_hooks_on_two_ranks_give_the_built_in_gradient_and_fail_together(alone, ranked):
    assert max(map(relative_error, ranked["hooks"]["gradients"], alone["grpo"]["gradients"])) < 1e-4
    assert ranked["failed"].startswith("On rank 1: The loss_func fails_on_the_last_rank must return")
    assert (ranked["folder"] / "failed/checkpoint-1").is_dir()


@pytest.mark.parametrize("failed", [False, True])
def test_a_failed_rank_does_not_wait_for_nccl(monkeypatch, failed):
    calls = []
    monkeypatch.setattr(ranks, "dist", Mock(get_backend=lambda: "nccl", destroy_process_group=lambda: calls.append(0)))
    monkeypatch.setattr(ranks, "signal", Mock(alarm=calls.append))
    monkeypatch.setattr(ranks, "sys", SimpleNamespace(last_exc=ValueError()) if failed else SimpleNamespace())
    ranks._leave()
    assert calls == [30 if failed else 0]


def test_two_ranks_spread_weights_as_one_does(alone, ranked):
    assert torch.equal(ranked["spread"], alone["spread"])
    assert not torch.equal(alone["spread"], alone["spread"].bfloat16().float())


def test_two_ranks_in_bf16_are_close_to_one(alone, ranked):
    assert relative_error(ranked["bf16"]["gradients"][0], alone["bf16"]["gradients"][0]) < 0.05


def test_what_each_rank_holds_and_needs_from_the_other(alone, ranked):
    shares = ranked["ppo-separate"]["shares"][-1]
    if ranked["sharded"]:
        assert shares == pytest.approx(
            {"policy": 0.5, "reference": 0.5, "critic": 0.5, "model": 0, "engine": 0}, abs=0.02
        )
    else:
        assert relative_error(ranked["unsynced"]["gradients"][0], alone["grpo"]["gradients"][0]) > 0.1


def test_checkpoints_move_between_one_rank_and_two(alone, ranked):
    assert relative_error(ranked["resumed"], alone["unbroken"]) < 1e-4
    assert relative_error(ranked_runs.resume(ranked["folder"] / "written"), alone["unbroken"]) < 1e-4


def test_every_rank_writes_part_of_a_folder_that_transformers_opens(ranked):
    folders = {"ppo-separate/final": ["model", "critic"], "written/checkpoint-2": ["model", "critic", "optimizer"]}
    for name, stems in folders.items():
        folder = ranked["folder"] / name
        assert all(len([*folder.glob(f"{stem}-*.safetensors")]) > 2 for stem in stems)
        assert {file.name for file in folder.glob("*.safetensors")} <= read_manifest(folder)["files"].keys()
        assert find_damage(folder) is None
    opened = AutoModelForCausalLM.from_pretrained(ranked["folder"] / "grpo-tied/final")
    assert torch.equal(weights_of(opened), ranked["grpo-tied"]["model"])


def test_the_text_of_a_group_goes_only_to_rank_0(alone, ranked):
    (expected,), (on_first, on_second) = alone["grpo"]["texts"], ranked["grpo"]["texts"]
    assert on_first == expected and all(map(any, expected))
    assert on_second == [[""] * 4, expected[1], [""] * 4]


def test_the_gradient_sum_begins_inside_the_last_backward_pass(ddp):
    first, last = ddp["overlap"]["begun"]
    assert first == 0 and last >= 9 and ddp["overlap"]["in all"] == ddp["overlap"]["weights"]


def test_hybrid_sharding_equals_one_rank(alone, fsdp2):
    hybrid, expected = fsdp2["hybrid"], alone["ppo-separate"]
    assert hybrid["shares"][-1]["policy"] == 1 and hybrid["samples"] == expected["samples"]
    assert max(map(relative_error, hybrid["gradients"], expected["gradients"])) < 1e-4
    opened = AutoModelForCausalLM.from_pretrained(fsdp2["folder"] / "hybrid/ppo-separate/checkpoint-2")
    assert torch.equal(weights_of(opened), hybrid["model"])


@pytest.mark.parametrize("case", from_folders.CASES)
def test_a_model_loaded_in_slices_trains_saves_and_resumes_as_on_one_rank(alone, fsdp2, tmp_path, case):
    actual, expected, models = fsdp2["folders"][case], alone["folders"][case], alone["folder"] / "models"
    assert relative_error(actual["gradients"][0], expected["gradients"][0]) < 1e-4
    assert relative_error(actual["model"], expected["model"]) < 1e-4
    own, theirs = (each["folder"] / "folders" / case for each in (fsdp2, alone))
    # Exporting checks the weights against the witness.
    exported = [tensors_in(path) for run in (own, theirs) if export(run, path := tmp_path / run.parts[-3])]
    torch.testing.assert_close(*exported, rtol=0, atol=3e-4)
    assert tensors_in(own / "final").keys() == tensors_in(theirs / "final").keys()
    if "resumed" in actual:
        unbroken = from_folders.resumed(case, models, theirs)
        assert relative_error(actual["resumed"], unbroken) < 1e-5
        assert relative_error(from_folders.resumed(case, models, own), unbroken) < 1e-5


@pytest.mark.parametrize("case", ["tied", "lora"])
def test_only_one_weight_is_whole_at_a_time_while_loading_saving_or_resuming(fsdp2, case):
    # gloo's thread may not have let go of the one before.
    embeddings, next_largest = VOCABULARY * 32, 48 * 32
    assert embeddings <= fsdp2["folders"][case]["most whole"] <= embeddings + next_largest


def test_mistakes_with_a_model_in_slices(fsdp2):
    results = fsdp2["folders"]
    assert "whole_model()" in results["reading"]
    assert results["other files"].startswith("Rank 1's copy of LlamaForCausalLM is not the same")
    assert results["full disk"].startswith("On rank 1: Cannot write") and results["kept"]


@pytest.mark.parametrize("scenario", ["raises", "dies"])
def test_when_one_node_fails_all_exit_and_the_run_resumes(alone, tmp_path, scenario):
    codes, output = launch("multi_node", scenario, tmp_path / "run", nodes=2)
    assert all(codes), output
    assert (
        output.count("On rank 1: The reward low_ids_until_step_2 failed") >= 2
        if scenario == "raises"
        else "SIGKILL" in output
    )
    assert (tmp_path / "run/checkpoint-2").is_dir()
    assert relative_error(ranked_runs.resume(tmp_path / "run"), alone["unbroken"]) < 1e-4


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp_version 1"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "fp16"),
        (PARALLELISM | {"PARALLELISM_CONFIG_TP_SIZE": "2"}, "tensor parallelism"),
        (PARALLELISM | {"PARALLELISM_CONFIG_DP_SHARD_SIZE": "4", "WORLD_SIZE": "6"}, "6 ranks do not make whole"),
        (PARALLELISM | {"PARALLELISM_CONFIG_DP_SHARD_SIZE": "8", "WORLD_SIZE": "2"}, "2 ranks do not make whole"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "each train alone"),
    ],
)
def test_unsupported_launchers_are_refused_by_name(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        Ranks.join()
