# Sourced by the other scripts. Makes .venv with the tested versions if need be, activates it, and goes to the root.
# The caller may set $extras, as in [dev].
cd "$(dirname "${BASH_SOURCE[0]}")/.."

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

if [ ! -x .venv/bin/pip ] || ! is_new_enough .venv/bin/python; then
  python=${PYTHON:-$(is_new_enough python3 && echo python3 || echo python3.15)}
  if ! is_new_enough "$python"; then
    echo "llmrl needs Python 3.15 or later. Set PYTHON to one." >&2
    exit 1
  fi
  if [ -e .venv ]; then
    echo "Replacing .venv, which is incomplete or was made by a Python older than 3.15."
  fi
  "$python" -m venv --clear .venv
fi
source .venv/bin/activate

wanted=$(cat pyproject.toml constraints.txt | cksum)
if [ "$(cat ".venv/installed${extras:-}" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing llmrl and its dependencies into .venv ..."
  python -m pip install --quiet --constraint constraints.txt --editable ".${extras:-}"
  echo "$wanted" > ".venv/installed${extras:-}"
fi
