#!/usr/bin/env bash
# The tests that launch whole programs or train until they learn. Arguments go to pytest.
set -euo pipefail
extras="[dev,quantized]"
source "$(dirname "$0")/setup.sh"

# A file's tests share their launches of several ranks, so they stay in one worker.
pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m long "$@"
