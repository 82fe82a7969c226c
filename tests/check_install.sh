#!/bin/sh
# Installs ebbtide as users do, outside the checkout, and runs its CLI there.
# Its argument is the source distribution.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
sdist=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
uv venv --quiet --python "$(command -v python)" venv
export VIRTUAL_ENV="$work/venv"
unset PYTHONPATH TORCH_CUDA_ARCH_LIST

echo "== The wheel, built from the source distribution for every default architecture"
uv build --quiet --wheel "$sdist" --out-dir dist
uv pip install --quiet dist/ebbtide-*-cp311-abi3-*.whl
if venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    venv/bin/ebbtide doctor
elif venv/bin/ebbtide doctor > /dev/null; then
    echo "doctor passed without a GPU" >&2
    exit 1
fi
venv/bin/ebbtide doctor --cpu --json > doctor.json
grep -q 'sm_80, compute_80, sm_89, sm_90a, sm_100a, sm_103a, sm_120' doctor.json
venv/bin/python "$root/examples/decode_step.py" | grep 'slots written: \[0, 2, 5\]'

if [ -e "$root/.git" ]; then
    echo "== The last commit, from its Git URL, for Hopper alone"
    TORCH_CUDA_ARCH_LIST=9.0a uv pip install --quiet --reinstall-package ebbtide "git+file://$root"
    venv/bin/ebbtide --help > /dev/null
    venv/bin/python - <<'PYTHON'
import os
from ebbtide import _C

size = os.path.getsize(_C.__file__) / 2**20
print(f"{_C.ARCHITECTURES}: {size:.1f} MiB")
assert _C.ARCHITECTURES == "sm_90a" and size < 8
PYTHON
fi
