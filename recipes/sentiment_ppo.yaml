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
learning_rate: 2.0e-5
vf_coef: 1.0
lam: 0.85
critic_lam: 0.85
beta: 0.03
max_steps: 90
eval_size: 48
eval_temperature: 1.0
num_generations_eval: 8
output_dir: runs/sentiment_ppo
