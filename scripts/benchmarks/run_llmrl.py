"""llmrl's side of a benchmark, at its defaults: run_llmrl.py WORKLOAD STEPS"""

import sys
import tempfile
from statistics import fmean

from workloads import LEARNING_RATE, MODEL, WORKLOADS, Meter, reward_model, rows, varied_reward


def main(workload, steps, folder):
    meter = Meter()
    import llmrl

    def count_tokens(completion_ids):
        meter.tokens += sum(map(len, completion_ids))
        return [None] * len(completion_ids)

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
    if workload.algorithm == "ppo":
        trainer_class, config = llmrl.PPOTrainer, llmrl.PPOConfig(critic=workload.critic, **settings)
        reward_model("auto").save_pretrained(f"{folder}/judge")
        reward = llmrl.RewardModel(f"{folder}/judge", MODEL)
    else:
        trainer_class, config, reward = llmrl.GRPOTrainer, llmrl.GRPOConfig(**settings), varied_reward
    trainer = trainer_class(MODEL, [reward, count_tokens], config, rows(workload, steps), callbacks=[meter.callback()])
    trainer.train()
    timed = trainer.state.log_history[1:]
    meter.report(**{name: fmean(step[name] for step in timed) for name in timed[0] if name.startswith("time/")})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(WORKLOADS[sys.argv[1]], int(sys.argv[2]), scratch)
