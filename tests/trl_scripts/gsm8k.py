"""GSM8K with several rewards and LoRA, as TRL's users write it: gsm8k.py MODEL DATA.jsonl"""

import re
import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

SYSTEM = "Think inside <reasoning> tags, then put the number inside <answer> tags."


def to_chat(row):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    return {"prompt": messages, "answer": row["answer"].split("####")[-1].strip()}


def tagged_answer(completion):
    return completion[0]["content"].split("<answer>")[-1].split("</answer>")[0].strip()


def correctness_reward(prompts, completions, answer, **kwargs):
    return [2.0 * (tagged_answer(completion) == gold) for completion, gold in zip(completions, answer)]


def format_reward(completions, **kwargs):
    return [0.5 * bool(re.search(r"</reasoning>\s*<answer>", each[0]["content"])) for each in completions]


def concise_reward(completions, **kwargs):
    return [-0.001 * len(tagged_answer(completion)) for completion in completions]


model_name, data_file = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model_name)
tokenizer.pad_token = tokenizer.eos_token
training_args = GRPOConfig(
    output_dir="outputs/gsm8k",
    run_name="gsm8k-lora",
    learning_rate=5e-6,
    adam_beta1=0.9,
    adam_beta2=0.99,
    weight_decay=0.1,
    warmup_steps=0.1,
    lr_scheduler_type="cosine",
    logging_steps=1,
    bf16=True,
    use_cpu=True,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    num_generations=4,
    max_completion_length=16,
    num_train_epochs=1,
    save_steps=100,
    max_grad_norm=0.1,
    report_to="none",
    log_on_each_node=False,
)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(model_name),
    processing_class=tokenizer,
    reward_funcs=[format_reward, concise_reward, correctness_reward],
    args=training_args,
    train_dataset=Dataset.from_json(data_file, cache_dir="cache").map(to_chat),
    peft_config=LoraConfig(
        r=4, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    ),
)
trainer.train()
trainer.save_model()
