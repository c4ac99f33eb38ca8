# One-line programming tasks, scored by their tests in a sandbox. Needs bubblewrap.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: recipes/one_liners.py:tasks
reward_funcs: code_reward
system_prompt: Answer with code only.
eval_size: 96
max_completion_length: 40
max_steps: 20
lr_scheduler_type: linear
output_dir: runs/one_liners_grpo
