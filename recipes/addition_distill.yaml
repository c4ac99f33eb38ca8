# On-policy distillation on the quickstart task, with no reward. Train the teacher first:
#   llmrl grpo --config recipes/addition_grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: runs/addition_grpo/final
train_dataset: recipes/addition.py:questions
system_prompt: Answer briefly.
eval_size: 200
max_completion_length: 32
max_steps: 15
# A teacher needs no group to compare with, so the quickstart's 64 replies a step can each have their own prompt.
prompts_per_step: 64
num_generations: 1
# Every token gets a signal of its own, so the learning rate can be higher than with rewards.
learning_rate: 3.0e-5
lr_scheduler_type: linear
output_dir: runs/addition_distill
