# A two-turn game whose right move depends on the environment's reply. The environment writes the prompts.
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment_factory: recipes/doors.py:Doors
reward_funcs: recipes/doors.py:escaped
system_prompt: Answer briefly.
max_completion_length: 64
max_turn_length: 6
learning_rate: 2.0e-5
beta: 0.02
critic: shared
max_steps: 30
eval_size: 100
output_dir: runs/doors_ppo
