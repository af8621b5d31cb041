#!/usr/bin/env bash
# Runs every GPU test and then the GPU benchmark, offline, and writes one JSON file.
#
#   scripts/gpu_check.sh [OUTPUT.json]
#
# It needs Python with torch, triton, transformers, rich, psutil, lazy_loader, cffi, setuptools and
# pytest, and a C++ compiler. The tests on several ranks also need mpi4py and mpirun. specstep need
# not be installed, and other packages may be in the folders that PYTHONPATH names.
set -euo pipefail

output=$(realpath -m "${1:-gpu_check.json}")
python=${PYTHON:-python3}
IFS=: read -ra folders <<< "${PYTHONPATH:-}"
if ((${#folders[@]})); then # They may be relative to the caller's folder.
    PYTHONPATH=$(realpath -m "${folders[@]}" | paste -sd:)
fi
cd "$(dirname "$0")/.."
if ! "$python" -c 'import cffi, lazy_loader, _cffi_backend'; then
    echo "gpu_check: put lazy_loader and cffi in a folder that PYTHONPATH names" >&2
    exit 2
fi
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "gpu_check: $python has no torch that sees a CUDA device" >&2
    exit 2
fi
mkdir -p "$(dirname "$output")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The CPU kernels only give the GPU's something to be compared with, so one path is enough.
"$python" setup.py -q build_py --build-lib "$work/site"
for library in probe model sampling; do
    SPECSTEP_BUILD=${library}_portable \
        "$python" setup.py -q build_ext --build-lib "$work/site" --build-temp "$work/$library" &
done
wait

export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export OMP_NUM_THREADS=1
unset TRITON_INTERPRET

# Only the files, and folders' fixtures, that speak of a GPU: the others may import the server's
# packages, which a GPU machine need not have.
shopt -s globstar
mapfile -t files < <(
    grep -liE 'gpu|cuda' tests/*/**/{test_*,conftest}.py | sed 's,/conftest.py,,' | sort
)
workers=()
if "$python" -c 'import xdist' 2>/dev/null; then
    workers=(-n auto --maxprocesses 8)
fi
status=0
"$python" -m pytest -q -ra --tb short -m 'gpu and not real_model' -p no:cacheprovider \
    --junitxml "$work/tests.xml" "${workers[@]}" "${files[@]}" || status=$?

"$python" -m specstep.apps.bench.suites.gpu.suite "$output" "$work/tests.xml"
echo "gpu_check: wrote $output after $SECONDS s"
exit $status
