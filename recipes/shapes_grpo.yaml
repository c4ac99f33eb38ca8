# Counting in pictures. Run it from the repository's root, with the extra `images` installed.
model: HuggingFaceTB/SmolVLM-256M-Instruct
train_dataset: recipes/shapes.py:training
eval_dataset: recipes/shapes.py:held_out
reward_funcs: recipes/shapes.py:correct
# Otherwise each picture is cut into 17 squares, each of which costs a pass of the vision tower.
image_processor_kwargs: {do_image_splitting: false}
max_completion_length: 4
max_steps: 100
lr_scheduler_type: linear
output_dir: runs/shapes_grpo
