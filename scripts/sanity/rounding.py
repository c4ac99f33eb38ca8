"""Trains `time-to-reward` in bf16, then scores the fp32 weights and their nearest bf16 ones: rounding.py SEED

With --unspread, the weights start in the middle of their bf16 steps.
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import llmrl
from llmrl.models.hardware import compute_dtype, default_device

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from run_to_reward import Race, held_out_score, make_trainer, questions


class ProductsInFp32(TorchDispatchMode):
    """Sums in fp32 and rounds once, as hardware with bf16 does. A processor without it would take hours otherwise."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator._opname
        is_product = name.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul")
        if not is_product or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs)
        target = args[0] if name.endswith("_") else kwargs.pop("out", None)
        result = operator.overloadpacket(*(each.float() if torch.is_tensor(each) else each for each in args), **kwargs)
        return result.bfloat16() if target is None else target.copy_(result)


def main(seed, unspread):
    (held_out, rows), race = questions(seed), Race()
    is_native = compute_dtype("auto", default_device()) == torch.bfloat16
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("llmrl.GRPOConfig", partial(llmrl.GRPOConfig, precision="bf16", save_steps=0)),
        mock.patch("llmrl.learner.optimizer.spread") if unspread else nullcontext(),
        nullcontext() if is_native else ProductsInFp32(),
    ):
        trainer = make_trainer("llmrl", seed, rows, race, folder)
        trainer.train()
    generator = llmrl.RolloutGenerator(trainer.model, precision="fp32")
    del trainer
    exact = held_out_score(generator, held_out, race)
    for weight in generator.model.parameters():
        weight.data.copy_(weight.bfloat16())
    generator.sync_weights()
    print(
        f"{len(race.rewards)} steps; {exact:.1%} right in fp32, {held_out_score(generator, held_out, race):.1%} in bf16"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--unspread", action="store_true")
    main(**vars(parser.parse_args()))
