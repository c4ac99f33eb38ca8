"""llmrl's side of a benchmark, at its defaults: run_llmrl.py WORKLOAD STEPS"""

import sys
import tempfile
from statistics import fmean

from workloads import (
    LEARNING_RATE,
    MODEL,
    TOOL_CALL,
    TURN_TOKENS,
    WORKLOADS,
    Meter,
    look_up,
    reward_model,
    rows,
    tool_tokenizer,
    varied_reward,
)


def main(workload, steps, folder):
    meter = Meter()
    from transformers import TrainerCallback

    import llmrl.chat

    class CountTokens(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            meter.tokens += state.log_history[-1]["completions/tokens"]

    settings = {
        "output_dir": folder,
        "max_steps": steps,
        "shuffle_dataset": False,
        "prompts_per_step": workload.prompts,
        "num_generations": workload.generations,
        "max_completion_length": workload.max_tokens,
        "num_iterations": workload.epochs,
        "learning_rate": LEARNING_RATE,
        "beta": workload.beta,
        "use_peft": workload.lora,
    }
    arguments = {"callbacks": [CountTokens(), meter.callback()]}
    if workload.turns > 1:
        llmrl.chat.ChatFormat.tool_calls = lambda *_: TOOL_CALL
        settings |= {"max_turns": workload.turns, "max_turn_length": TURN_TOKENS}
        arguments |= {"tools": [look_up], "processing_class": tool_tokenizer()}
    if workload.algorithm == "ppo":
        trainer_class, config = llmrl.PPOTrainer, llmrl.PPOConfig(critic=workload.critic, **settings)
        reward_model("auto").save_pretrained(f"{folder}/judge")
        reward = llmrl.RewardModel(f"{folder}/judge", MODEL)
    else:
        trainer_class, config, reward = llmrl.GRPOTrainer, llmrl.GRPOConfig(**settings), varied_reward
    trainer = trainer_class(MODEL, reward, config, rows(workload, steps), **arguments)
    trainer.train()
    timed = trainer.state.log_history[1:]
    meter.report(**{name: fmean(step[name] for step in timed) for name in timed[0] if name.startswith("time/")})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(WORKLOADS[sys.argv[1]], int(sys.argv[2]), scratch)
