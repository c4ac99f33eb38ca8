# The quickstart task under a loss of your own. SAPO's gate matters from a step's second update on.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: recipes/addition.py:questions
reward_funcs: recipes/addition.py:correct
loss_func: recipes/sapo.py:sapo
normalizer: sequences
num_minibatches: 2
system_prompt: Answer briefly.
eval_size: 200
max_completion_length: 32
max_steps: 30
lr_scheduler_type: linear
output_dir: runs/addition_sapo
