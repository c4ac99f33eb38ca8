"""What each rank of test_ranks.py runs: ranked_runs.py SCENARIO FOLDER. With one process, it is the reference."""

import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from llmrl import RunError, Target, UsageError
from llmrl.distributed import gradient_sum
from llmrl.distributed.ranks import Ranks
from llmrl.models.deferred import Deferred
from llmrl.models.rounding import spread
from tests.distributed import from_folders, short_of_memory
from tests.own_grpo import HOOKS, clipped
from tests.tiny import (
    HELD_OUT,
    ROWS,
    Spy,
    flat_weights,
    low_ids,
    make_model,
    make_session,
    make_trainer,
    spied_run,
    weights_of,
)
from tests.vision import make_processor, make_seer, noise

# Three prompts do not divide over two ranks.
SHARED = {"prompts_per_step": 3, "max_steps": 2, "beta": 0.1, "learning_rate": 1e-4, "max_grad_norm": 0.0}
CASES = {
    "grpo": ("grpo", {"num_minibatches": 2, "max_tokens_per_batch": 40, "eval_dataset": HELD_OUT[:3]}),
    "grpo-lora": ("grpo", {"use_peft": True, "gradient_checkpointing": True}),
    "grpo-tied": ("grpo", {"family": "gpt2", "max_grad_norm": 0.01}),
    "hooks": ("grpo", {"num_minibatches": 2, "max_tokens_per_batch": 25, **HOOKS}),
    "teacher": ("grpo", {"teacher_model": make_model(seed=1, hidden_size=16)}),
    "ppo-shared": ("ppo", {"entropy_coef": 0.01, "critic_warmup_steps": 1}),
    "ppo-separate": ("ppo", {"critic": "separate"}),
    "ppo-lora": ("ppo", {"critic": "separate", "use_peft": True}),
    # The first rank samples for two pictures, and the second for text alone.
    "pictures": ("ppo", {"critic": "separate", "max_tokens_per_batch": 60, "shuffle_dataset": False, "seer": "gemma3"}),
    "ppo-idle-rank": ("ppo", {"prompts_per_step": 1, "num_generations": 1}),
}
RESUMED = SHARED | {"critic": "separate", "save_steps": 100}


def only_rank_0_logs(completion_ids, log_metric):
    if os.environ.get("RANK", "0") == "0":
        log_metric("mine", 1)
    return low_ids(completion_ids)


def held_shares(trainer):
    """For each network, the share of its weights that this rank holds; and the same for the user's model."""

    def held(module):
        weights = (weight for weight in module.parameters() if not isinstance(weight, Deferred))
        return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in weights)

    networks = {name: network for name, network in vars(trainer.session.networks).items() if network}
    whole = {name: sum(weight.numel() for weight in network.parameters()) for name, network in networks.items()}
    engine = trainer.session.sampler.engine._network
    others = {"model": held(trainer.model) / whole["policy"], "engine": held(engine) / whole["policy"]}
    return {name: held(network) / whole[name] for name, network in networks.items()} | others


def run_case(folder, name, **more):
    kind, options = CASES[name]
    settings = SHARED | options | more
    model = make_model(settings.pop("family", "llama"))
    if family := settings.pop("seer", None):
        rows = [row | {"image": None if number % 3 == 1 else noise(number)} for number, row in enumerate(ROWS)]
        model, settings = make_seer(family), settings | {"rows": rows, "tokenizer": make_processor(family)}
    trainer = make_trainer(folder / name, kind, model=model, rewards=only_rank_0_logs, **settings)
    spy, shares = Spy(trainer), []
    trainer.session.optimizer.adamw.register_step_post_hook(lambda *_: shares.append(held_shares(trainer)))
    trainer.train()
    in_model = weights_of(trainer.model)
    texts = trainer.ranks.gather(lambda: [[episode.text for episode in group.episodes] for group in spy.groups[0]])
    return {"texts": texts, "samples": spy.completions, "gradients": spy.gradients, "shares": shares, "model": in_model}


def own_loop(folder, **options):
    """Two steps on a session, each of a sampled and a supervised call."""
    session = make_session(beta=0.1, learning_rate=1e-4, max_tokens_per_batch=40, **options)
    samples, norms, refusals = [], [], []
    for _ in range(2):
        episodes = [episode for group in session.sample(ROWS[:3]) for episode in group]
        samples += [episode.completion_ids for episode in episodes]
        session.forward_backward([Target(episode, low_ids([episode.completion_ids])[0]) for episode in episodes])
        session.forward_backward([Target(session.episode("Say yes:", " yes"), 1)])
        norms.append(session.optim_step()["grad_norm"])
    rank = session.ranks.rank
    for call in (
        lambda: session.sample(ROWS[rank:]),
        lambda: session.forward_backward([Target(episodes[0], 1 + rank)]),
    ):
        try:
            call()
        except UsageError as error:
            refusals.append(str(error))
    session.save_model(folder)
    with session.whole_model() as model:
        weights = weights_of(model)
    scores = torch.cat(session.logprobs(episodes))
    return {"samples": samples, "norms": norms, "model": weights, "scores": scores, "refusals": refusals}


def random_rows():
    yield from ({"prompt": str(random.SystemRandom().random())} for _ in ROWS)


def unequal_starts(folder):
    """Each rank makes its own adapter, as a script without a seed does."""
    rank, refusals = int(os.environ.get("RANK", 0)), []
    model = make_model()
    torch.manual_seed(rank)
    trainer = make_trainer(folder / "unseeded", model=get_peft_model(model, LoraConfig()), max_steps=2)
    trainer.train()
    for options in ({"model": make_model(seed=rank), "use_peft": True}, {"seed": rank}, {"rows": ROWS[rank:]}):
        try:
            make_trainer(folder / "refused", **options)
        except UsageError as error:
            refusals.append(str(error))
    session = make_session()
    session.ranks.on_main(lambda: bool(session.model.load_state_dict(make_model(seed=7).state_dict())))
    episodes = [session.episode(row["prompt"], "yes") for row in ROWS]
    _, spy = spied_run(folder / "random", rows=random_rows)
    return {
        "weights": trainer.ranks.gather(lambda: weights_of(trainer.model)),
        "refusals": refusals,
        "edited": torch.cat(session.logprobs(episodes)),
        "own prompts": [group.task.prompt_ids == group.episodes[0].prompt_ids for group in spy.groups[0]],
    }


def after_an_exception(folder):
    class Raises(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2 and state.is_world_process_zero:
                raise ValueError

    trainer = make_trainer(folder / "raised", max_steps=3, save_steps=100, callbacks=[Raises()])
    with suppress(ValueError, RunError):
        trainer.train()
    return weights_of(trainer.model)


def after_a_failed_loss(folder):
    def fails_on_the_last_rank(logprobs, old_logprobs, advantages):
        is_due = trainer.state.global_step == 1 and trainer.ranks.rank == trainer.ranks.size - 1
        return None if is_due else clipped(logprobs, old_logprobs, advantages)

    trainer = make_trainer(folder / "failed", max_steps=2, save_steps=100, loss_func=fails_on_the_last_rank)
    try:
        trainer.train()
    except RunError as error:
        return str(error)


def overlap():
    """For each of this rank's backward passes, how many all-reduces had begun when it came to the first layer."""
    session, begun = make_session(max_tokens_per_batch=30), []

    def watch(module, inputs, output):
        output.register_hook(lambda _: begun.append(all_reduce.call_count))

    session.networks.policy.layers[0].register_forward_hook(watch)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        session.forward_backward(short_of_memory.random_targets(short_of_memory.LENGTHS))
        session.optim_step()
    return {"begun": begun, "in all": all_reduce.call_count, "weights": len(session.weights.masters)}


def in_copies(folder):
    """Hybrid sharding, in which each of the two ranks has a copy of its own."""
    sizes = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"}
    with mock.patch.dict(os.environ, sizes):
        return run_case(folder / "hybrid", "ppo-separate", save_steps=100)


def spread_weights(folder):
    """Of a bf16 run that starts from an fp32 run's result."""
    make_trainer(folder / "first", model=make_model().bfloat16(), learning_rate=0.0).train()
    trainer = make_trainer(folder / "second", model=str(folder / "first/final"), precision="bf16")
    trainer.session.weights.move_masters(trainer.session.weights.rounded, spread)
    return flat_weights(trainer)


def equivalence(folder):
    results = {name: run_case(folder, name) for name in CASES}
    results |= {"session": own_loop(folder / "own"), "session-lora": own_loop(folder / "own-lora", use_peft=True)}
    results |= {"unequal": unequal_starts(folder), "raised": after_an_exception(folder)}
    results["failed"] = after_a_failed_loss(folder)
    with mock.patch.object(gradient_sum, "dist"):
        results["unsynced"] = run_case(folder, "grpo", overwrite_output_dir=True)
    results["bf16"] = run_case(folder / "bf16", "ppo-separate", precision="bf16", max_completion_length=1, max_steps=1)
    results["spread"] = spread_weights(folder)
    make_trainer(folder / "written", "ppo", **RESUMED).train()
    if (folder / "inherited").exists():
        results["resumed"] = resume(folder / "inherited")
    if "RANK" in os.environ:
        results["short of memory"] = short_of_memory.all_cases()
        results |= {"hybrid": in_copies(folder)} if Ranks.join().shards else {"overlap": overlap()}
    if "RANK" not in os.environ or Ranks.join().shards:
        results["folders"] = from_folders.all_cases((folder / "models").resolve(), folder / "folders")
    if os.environ.get("RANK", "0") == "0":
        torch.save(results, folder / "results.pt")


def resume(folder, **options):
    trainer = make_trainer(folder, "ppo", **RESUMED | {"max_steps": 3} | options)
    trainer.train(resume_from_checkpoint=True, allow_changes="reward_funcs")
    return flat_weights(trainer)


def failing(folder, failure):
    def low_ids_until_step_2(completion_ids, trainer_state):
        if trainer_state.global_step == 2 and os.environ["RANK"] == "1":
            failure()
        return low_ids(completion_ids)

    resume(folder, rewards=low_ids_until_step_2, save_steps=1 if failure is die else 100)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    scenario, folder = sys.argv[1], Path(sys.argv[2])
    if scenario == "equivalence":
        equivalence(folder)
    else:
        failing(folder, {"raises": lambda: 1 / 0, "dies": die}[scenario])
