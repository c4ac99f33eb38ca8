#!/usr/bin/env bash
# Installs a wheel and a git URL, each in a new environment outside the checkout, and trains there as a user would.
set -euo pipefail
source "$(dirname "$0")/../setup.sh"
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git clone --quiet "$root" "$scratch/source"
pip wheel --quiet --no-deps --wheel-dir "$scratch" "$scratch/source"
cd "$scratch"
printf '{"prompt": "The weather is"}\n{"prompt": "My dog likes"}\n' > prompts.jsonl
printf 'def brevity(texts):\n    return [-len(text) / 100 for text in texts]\n' > my_rewards.py

for package in "$scratch"/llmrl-*.whl "git+file://$root"; do
  python -m venv --clear environment
  environment/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$package"
  environment/bin/llmrl grpo --model distilbert/distilgpt2 --train_dataset prompts.jsonl \
    --reward_funcs my_rewards.py:brevity --max_steps 2 --prompts_per_step 2 --max_completion_length 8 \
    --output_dir run --overwrite_output_dir
  environment/bin/llmrl report run
  echo "ok: $package"
done
