"""Options from TrlParser and a YAML file, as TRL's users write it: parsed.py --config parsed.yaml ..."""

from datasets import Dataset
from trl import (
    GRPOConfig,
    GRPOTrainer,
    ModelConfig,
    ScriptArguments,
    TrlParser,
    get_peft_config,
    get_quantization_config,
)


def length_reward(completions, **kwargs):
    return [-abs(20 - len(completion)) for completion in completions]


script_args, training_args, model_args = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
training_args.model_init_kwargs = {
    "revision": model_args.model_revision,
    "attn_implementation": model_args.attn_implementation,
    "dtype": model_args.dtype,
}
dataset = Dataset.from_json(script_args.dataset_name, cache_dir="cache").rename_column("question", "prompt")
dataset = dataset.train_test_split(test_size=1, seed=0)
trainer = GRPOTrainer(
    model=model_args.model_name_or_path,
    reward_funcs=length_reward,
    args=training_args,
    train_dataset=dataset[script_args.dataset_train_split],
    eval_dataset=dataset[script_args.dataset_test_split] if training_args.eval_strategy != "no" else None,
    quantization_config=get_quantization_config(model_args),
    peft_config=get_peft_config(model_args),
)
trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
trainer.save_model(training_args.output_dir)
trainer.accelerator.print(f"Saved to {training_args.output_dir}")
if training_args.push_to_hub:
    trainer.push_to_hub(dataset_name=script_args.dataset_name)
trainer.end()
