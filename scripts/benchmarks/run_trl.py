"""TRL's side of a benchmark: run_trl.py WORKLOAD STEPS (MICRO_BATCH | defaults)

With a micro-batch size it runs at its fastest: no gradient checkpointing, and bf16 weights where those are native.
"""

import sys
import tempfile

from meter import Meter, report
from workloads import (
    LEARNING_RATE,
    MODEL,
    TOOL_CALL,
    TURN_TOKENS,
    WORKLOADS,
    look_up,
    model_name,
    peer_dtype,
    reward_model,
    rows,
    tool_tokenizer,
    unsplit_processor,
    varied_reward,
)


def shared_settings(workload, micro_batch, folder):
    size = micro_batch or 8
    return {
        "output_dir": folder,
        "use_cpu": True,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "temperature": 1.0,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": workload.prompts * workload.generations // size,
        "save_strategy": "no",
        "report_to": "none",
        **({"gradient_checkpointing": False, "bf16": False} if micro_batch else {}),
    }


def with_frozen_tower(name, dtype):
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    return model


def grpo(workload, steps, settings, dtype, meter):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer import grpo_trainer

    arguments = {}
    if workload.turns > 1:
        parse = grpo_trainer.parse_response
        grpo_trainer.parse_response = lambda *args, **kwargs: parse(*args, **kwargs) | TOOL_CALL
        limits = {
            "max_tool_calling_iterations": workload.turns - 1,
            "generation_kwargs": {"max_new_tokens": TURN_TOKENS},
        }
        settings, arguments = settings | limits, {"tools": [look_up], "processing_class": tool_tokenizer()}

    class Counting(GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            results = super()._generate_single_turn(*args, **kwargs)
            meter.tokens += sum(map(len, results[0]))
            return results

    config = GRPOConfig(
        max_steps=steps,
        shuffle_dataset=False,
        num_generations=workload.generations,
        max_completion_length=workload.max_tokens,
        beta=workload.beta,
        model_init_kwargs=None if workload.pictures else {"dtype": dtype},
        **settings,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if workload.lora else None
    dataset = Dataset.from_list(rows(workload, steps))
    model = model_name(workload, settings["output_dir"])
    if workload.pictures:
        model, arguments = with_frozen_tower(model, dtype), {"processing_class": unsplit_processor()}
    return Counting(model, varied_reward, config, dataset, peft_config=lora, **arguments)


def ppo(workload, steps, settings, dtype, meter):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    truncate = ppo_trainer.truncate_response

    def truncate_and_count(stop_id, pad_id, responses):
        stops = (responses == stop_id).int()
        meter.tokens += int((stops.cumsum(1) - stops == 0).sum())
        return truncate(stop_id, pad_id, responses)

    ppo_trainer.truncate_response = truncate_and_count
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in rows(workload, steps)
    ]
    dataset = Dataset.from_dict({"input_ids": [prompt["input_ids"] for prompt in prompts]})
    config = PPOConfig(
        total_episodes=workload.prompts * steps,
        response_length=workload.max_tokens,
        num_ppo_epochs=workload.epochs,
        kl_coef=workload.beta,
        stop_token="eos",
        num_sample_generations=0,
        # TRL steps the optimizer after each minibatch's micro-batches, so this is one update an epoch.
        num_mini_batches=1,
        **settings,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype) for _ in range(2))
    return PPOTrainer(
        config, tokenizer, policy, reference, reward_model(dtype), dataset, reward_model(dtype), None, dataset
    )


if __name__ == "__main__":
    meter = Meter()
    workload, steps = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    micro_batch = None if sys.argv[3] == "defaults" else int(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        build = ppo if workload.algorithm == "ppo" else grpo
        settings = shared_settings(workload, micro_batch, scratch)
        dtype = peer_dtype() if micro_batch and not workload.fp32 else "float32"
        trainer = build(workload, steps, settings, dtype, meter)
        trainer.add_callback(meter.callback())
        trainer.train()
    report(meter.result())
