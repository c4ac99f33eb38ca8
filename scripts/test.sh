#!/usr/bin/env bash
# Lint, types, import layers and the tests. Arguments go to pytest.
set -euo pipefail
extras="[dev,quantized]"
source "$(dirname "$0")/setup.sh"

ruff check .
ruff format --check .
mypy
lint-imports
# A file's tests share their models and servers, so they stay in one worker.
pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
