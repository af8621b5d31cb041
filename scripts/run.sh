#!/usr/bin/env bash
# Runs a command in the checkout's own environment, .venv. The first run creates that environment
# and builds the kernels; later ones rebuild only when something has changed.
#
#   scripts/run.sh specstep generate --model ... "A prompt"
#   scripts/run.sh --dev pytest       # with the test and lint tools
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
extras=mpich,serve
if [[ ${1:-} == --dev ]]; then
  extras=$extras,dev
  shift
fi

pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }

# PyPI's torch for Linux brings gigabytes of CUDA, which a machine without a GPU does not need.
install_cpu_torch() {
  [[ $(uname -s) == Linux ]] || return 0
  if nvidia-smi -L >/dev/null 2>&1 || pip show -q torch 2>/dev/null; then return 0; fi
  local version
  version=$(pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | sort -V | tail -n 1) || true
  if [[ -n $version ]] && pip install -q "torch>=2.11" "torch==$version"; then return 0; fi
  pip install -q --retries 1 "torch>=2.11" --index-url https://download.pytorch.org/whl/cpu ||
    echo "No CPU build of torch is to be had, so the default build follows."
}

set_up() {
  echo "Setting up $venv and building the kernels. This takes a few minutes, once."
  if [[ ! -x $venv/bin/pip ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "specstep needs Python 3.11 or newer. Name one with PYTHON=..."
      exit 1
    }
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  install_cpu_torch
  pip install -q -e "$root[$extras]"
}

sources=$(cd "$root" && find pyproject.toml setup.py ops/csrc -type f | sort | xargs cat | cksum)
built=$(cat "$venv/built" 2>/dev/null || true)
if [[ $built != "$sources $extras"* ]]; then
  set_up >&2 </dev/null
  echo "$sources $extras" >"$venv/built"
fi

export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
exec "${@:-true}"
