# Short explanations, scored by a larger model. Point base_url and model at your judge, and put any key in JUDGE_API_KEY.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: recipes/explanations.py:questions
reward_funcs:
  name: Judge
  args:
    base_url: http://127.0.0.1:8000/v1
    model: Qwen/Qwen2.5-7B-Instruct
    side_by_side: true
    rubric: |
      The explanation is true, and {reader} could follow it.
      It has two finished sentences. A false statement or a repeated phrase earns 2 at most.
as_chat: true
eval_size: 20
max_completion_length: 80
max_steps: 50
beta: 0.03
output_dir: runs/explanations_grpo
