# Sourced by the other scripts. Makes .venv with the tested versions if need be, activates it, and goes to the root.
# The caller may set $extras, as in [dev].
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llmrl needs Python 3.11 or later. Set PYTHON to one.")'
  "${PYTHON:-python3}" -m venv .venv
fi
source .venv/bin/activate

wanted=$(cat pyproject.toml constraints.txt | cksum)
if [ "$(cat ".venv/installed${extras:-}" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing llmrl and its dependencies into .venv ..."
  python -m pip install --quiet --constraint constraints.txt --editable ".${extras:-}"
  echo "$wanted" > ".venv/installed${extras:-}"
fi
