# Steers a small model towards positive text, with a classifier as the reward.
model: distilbert/distilgpt2
train_dataset: recipes/sentiment.py:openings
reward_funcs:
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  args: {label: POSITIVE}
critic: shared
prompts_per_step: 16
num_generations: 4
max_completion_length: 20
learning_rate: 3.0e-5
beta: 0.04
max_steps: 80
eval_size: 48
eval_temperature: 1.0
num_generations_eval: 8
output_dir: runs/sentiment_ppo
