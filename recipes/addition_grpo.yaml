# The quickstart. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: recipes/addition.py:questions
reward_funcs: recipes/addition.py:correct
system_prompt: Answer briefly.
eval_size: 200
max_completion_length: 32
max_steps: 70
lr_scheduler_type: linear
output_dir: runs/addition_grpo
