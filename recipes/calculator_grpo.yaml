# Teaches a model to reach for a calculator. The model's chat template must support tools.
model: Qwen/Qwen2.5-0.5B-Instruct
train_dataset: recipes/calculator.py:questions
tools: [recipes/calculator.py:calculate]
reward_funcs: math_reward
max_turns: 4
max_steps: 100
eval_size: 200
output_dir: runs/calculator_grpo
