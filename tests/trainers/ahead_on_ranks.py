"""What each of two ranks runs for test_staleness.py: ahead_on_ranks.py FOLDER VLLM_URL."""

import copy
import os
import sys
from pathlib import Path

import pytest
from transformers import TrainerCallback

from llmrl.errors import RewardError
from tests.ahead import ROWS, ages_of, rows_of, unhurried
from tests.tiny import Spy, low_ids, make_trainer, read_log
from tests.waiting import eventually, our_threads


def nothing_is_too_old_or_lost(folder, kind, prompts, **options):
    models = []

    class Versions(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            with trainer.session.weights.in_model():
                models.append(copy.deepcopy(model))

    options |= {"rows": ROWS[: 4 * prompts], "prompts_per_step": prompts, "max_steps": None, "learning_rate": 1e-2}
    trainer = make_trainer(folder, kind, max_staleness=2, callbacks=[Versions()], **options)
    spy = Spy(trainer)
    trainer.train()
    assert sorted([*rows for rows in rows_of(spy)]) == list(range(1, 4 * prompts + 1))
    assert 0 < max([*ages for ages in ages_of(spy, models)]) <= 2


def a_failure_on_one_rank_stops_both(folder):
    async def judge(prompts, completion_ids):
        if "Say 5:" in prompts:
            raise OSError("down")
        return low_ids(completion_ids)

    options = {"rows": ROWS, "shuffle_dataset": False, "max_steps": 6, "max_staleness": 2, "save_steps": 100}
    with pytest.raises(RewardError, match=r"On rank 1: .*row 6"):
        make_trainer(folder, rewards=judge, **options).train()
    assert len(read_log(folder)) == 2 and (folder / "checkpoint-2").is_dir()


if __name__ == "__main__":
    root, url, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    for is_sharded in ("false", "true"):
        os.environ["ACCELERATE_USE_FSDP"], folder = is_sharded, root / is_sharded
        nothing_is_too_old_or_lost(folder / "slow", "grpo", 3, **unhurried(rank, 0.1))
        nothing_is_too_old_or_lost(folder / "idle rank", "ppo", 1)
        nothing_is_too_old_or_lost(folder / "vllm", "grpo", 2, vllm_server_base_url=url, max_completion_length=2)
        a_failure_on_one_rank_stops_both(folder / "failed")
    assert eventually(lambda: not our_threads())
