#!/usr/bin/env bash
# Teaches a 135M model to add. Arguments go to `llmrl grpo`.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

exec llmrl grpo --config recipes/addition_grpo.yaml --output_dir "runs/quickstart-$(date +%Y%m%d-%H%M%S)" "$@"
