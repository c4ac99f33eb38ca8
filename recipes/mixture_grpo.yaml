# Additions and the doors game in one run, each with its own reward and held-out figures.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Answer briefly.
train_dataset:
  sums:
    train_dataset: recipes/addition.py:questions
    reward_funcs: recipes/addition.py:correct
    weight: 3
  doors:
    environment_factory: recipes/doors.py:Doors
    reward_funcs: recipes/doors.py:escaped
eval_size: 50
max_completion_length: 64
max_turn_length: 24
max_steps: 40
output_dir: runs/mixture_grpo
