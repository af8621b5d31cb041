#!/usr/bin/env bash
# Runs the tests with the oldest version of each dependency that pyproject.toml allows. It downloads
# several GB and builds the kernels, so CI does not run it. The checkout is left as it is.
#
#   scripts/check_floors.sh                      # every test
#   scripts/check_floors.sh tests/api -x         # arguments go to pytest
#   FLOORS_DIR=/tmp/floors scripts/check_floors.sh   # keeps the environment for the next run
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${FLOORS_DIR:-} ]]; then
  FLOORS_DIR=$(mktemp -d)
  trap 'rm -rf "$FLOORS_DIR"' EXIT
fi
FLOORS_DIR=$(mkdir -p "$FLOORS_DIR" && cd "$FLOORS_DIR" && pwd)
work=$FLOORS_DIR/specstep-copy
venv=$FLOORS_DIR/venv
rm -rf "$work"
mkdir "$work"

git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" --null --ignore-failed-read -T - -cf - | tar -C "$work" -xf -
cd "$work"

"${PYTHON:-python3}" -m venv "$venv"
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
pip --disable-pip-version-check install -q uv
uv pip compile -q --resolution lowest-direct --extra mpich --extra serve --extra plot \
  pyproject.toml -o floors.txt
# The test tools have no floors, and take any version that fits beside ours.
uv pip install -c floors.txt -e ".[dev]"
pytest "$@"
