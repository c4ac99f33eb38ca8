# Steers a small model towards positive text, with a classifier as the reward.
model: distilbert/distilgpt2
train_dataset: recipes/sentiment.py:openings
reward_funcs:
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  args: {label: POSITIVE}
critic: separate
critic_learning_rate: 1.0e-4
prompts_per_step: 16
num_generations: 4
max_completion_length: 20
learning_rate: 2.0e-5
vf_coef: 1.0
lam: 0.8
critic_lam: 0.8
beta: 0.03
max_steps: 60
eval_size: 48
eval_temperature: 1.0
num_generations_eval: 8
output_dir: runs/sentiment_ppo
