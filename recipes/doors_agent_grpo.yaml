# doors_grpo.yaml with an agent in place of the environment. It needs `pip install openai`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
agent: recipes/doors_agent.py:play
max_completion_length: 64
learning_rate: 2.0e-5
beta: 0.02
max_steps: 60
eval_size: 100
output_dir: runs/doors_agent_grpo
