"""llmrl's side of a benchmark, at its defaults: run_llmrl.py WORKLOAD STEPS

The first step warms up. One more step, which is not timed, counts the matrix products.
"""

import copy
import sys
import tempfile
from statistics import fmean

from meter import Meter, report
from workloads import (
    LEARNING_RATE,
    MODEL,
    TOOL_CALL,
    TURN_TOKENS,
    WORKLOADS,
    end_at_random_lengths,
    look_up,
    model_name,
    reward_model,
    rows,
    tool_tokenizer,
    unsplit_processor,
    varied_reward,
)


def generating(workload, steps, folder, meter):
    from llmrl import RolloutGenerator

    generator = RolloutGenerator(model_name(workload, folder), max_cache_tokens=workload.cache_tokens)
    if workload.median_tokens:
        end_at_random_lengths(workload.median_tokens)
    prompts = [row["prompt"] for row in rows(workload, steps)]

    def step(number):
        batch = prompts[number * workload.prompts :][: workload.prompts]
        groups = generator.generate(
            batch, num_generations=workload.generations, max_completion_length=workload.max_tokens, seed=number
        )
        return sum(episode.num_actions for group in groups for episode in group)

    meter.mark()
    for number in range(steps):
        meter.tokens += step(number)
        meter.mark()
    return {}, lambda: step(steps - 1)


def make_trainer(workload, steps, folder):
    import llmrl
    from llmrl.chat.tool_calls import ToolParser

    settings = {
        "output_dir": f"{folder}/run",
        "max_steps": steps,
        "shuffle_dataset": False,
        "prompts_per_step": workload.prompts,
        "num_generations": workload.generations,
        "max_completion_length": workload.max_tokens,
        "num_iterations": workload.epochs,
        "learning_rate": LEARNING_RATE,
        "beta": workload.beta,
        "use_peft": workload.lora,
        "precision": "fp32" if workload.fp32 else "auto",
    }
    arguments = {}
    if workload.turns > 1:
        ToolParser.parse = lambda *_: (copy.deepcopy(TOOL_CALL["tool_calls"]), "")
        ToolParser.reads_probe = lambda *_: True
        settings |= {"max_turns": workload.turns, "max_turn_length": TURN_TOKENS}
        arguments |= {"tools": [look_up], "processing_class": tool_tokenizer()}
    if workload.pictures:
        arguments["processing_class"] = unsplit_processor()
    if workload.algorithm == "ppo":
        trainer_class, config = llmrl.PPOTrainer, llmrl.PPOConfig(critic=workload.critic, **settings)
        reward_model("auto").save_pretrained(f"{folder}/judge")
        reward = llmrl.RewardModel(f"{folder}/judge", MODEL)
    else:
        trainer_class, config, reward = llmrl.GRPOTrainer, llmrl.GRPOConfig(**settings), varied_reward
    return trainer_class(model_name(workload, folder), reward, config, rows(workload, steps), **arguments)


def training(workload, steps, folder, meter):
    from transformers import TrainerCallback

    from llmrl.runs.state import Position

    class CountTokens(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            meter.tokens += state.log_history[-1]["completions/tokens"]

    trainer = make_trainer(workload, steps, folder)
    trainer.add_callback(CountTokens())
    trainer.add_callback(meter.callback())
    trainer.train()

    def step():
        if workload.pictures:  # The tower's products count too, and these pictures have been seen.
            trainer.session.networks.policy.sight.forget_features()
        position = Position(step=steps - 1, cursor=(steps - 1) * workload.prompts, beta=workload.beta)
        return trainer.loop.learn(position, trainer.loop.explore(position))[1]["completions/tokens"]

    timed = trainer.state.log_history[1:]
    return {name: fmean(step[name] for step in timed) for name in timed[0] if name.startswith("time/")}, step


def main(workload, steps, folder):
    meter = Meter()
    phases, step = (generating if workload.algorithm == "generate" else training)(workload, steps, folder, meter)
    result = meter.result() | phases

    from floor import ProductCounter, peak_flops

    from llmrl.models.hardware import compute_dtype, default_device

    peak = peak_flops(compute_dtype("fp32" if workload.fp32 else "auto", default_device()))
    with ProductCounter() as counter:
        tokens = step()
    floor = 1000 * counter.flops / peak / tokens
    report(result | {"peak_gflops": peak / 1e9, "product_share": floor / result["ms_per_token"]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(WORKLOADS[sys.argv[1]], int(sys.argv[2]), scratch)
