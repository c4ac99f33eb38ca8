# The quickstart task under PPO, at its defaults.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: recipes/addition.py:questions
reward_funcs: recipes/addition.py:correct
system_prompt: Answer briefly.
eval_size: 200
max_completion_length: 32
max_steps: 30
# The default. An option that only PPO has tells `llmrl check` which trainer to try.
critic: shared
output_dir: runs/addition_ppo
