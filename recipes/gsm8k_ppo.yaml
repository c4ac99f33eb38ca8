# Grade-school maths (Cobbe et al. 2021), read as published. Sized for one GPU.
model: Qwen/Qwen2.5-0.5B-Instruct
train_dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: Reason step by step, then give the final answer as \boxed{number}.
reward_funcs: math_reward
prompts_per_step: 32
max_completion_length: 512
critic: shared
lam: adaptive
num_minibatches: 2
max_steps: 200
eval_steps: 50
output_dir: runs/gsm8k_ppo
