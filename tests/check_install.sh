#!/bin/sh
# Installs ebbtide as users do, outside the checkout, and runs its CLI there.
# Its argument is the folder that `make dist` fills.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
dist=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
uv venv --quiet --python "$(command -v python)" venv
export VIRTUAL_ENV="$work/venv"
unset PYTHONPATH TORCH_CUDA_ARCH_LIST

echo "== The wheel, built from the source distribution for every default architecture"
uv pip install --quiet "$dist"/ebbtide-*-cp311-abi3-*.whl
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

# The environment now stands in for each engine's image. Its torch and its engine lack packages that
# they ask for, so a command that resolved their needs would add or replace some.
uv pip install --quiet pip
uv pip uninstall --quiet triton
installed() { stat --format='%n %i %Y' venv/lib/*/site-packages/*.dist-info/METADATA | sort; }
for engine in vllm sglang; do
    dockerfile="$root/docker/$engine.Dockerfile"
    echo "== The commands of docker/$engine.Dockerfile"
    uv pip uninstall --quiet ebbtide psutil rich typer
    uv pip install --quiet --no-deps "$engine==$(sed -n 's/^ARG BASE=.*:v//p' "$dockerfile")"
    installed > before
    sed -z 's/\\\n//g' "$dockerfile" | sed -n 's/^RUN //p' > commands
    PATH="$work/venv/bin:$PATH" WHEELS="$dist" sh -e commands > log 2>&1 || { cat log >&2; exit 1; }
    installed > after
    changes=$(comm -3 before after | sed 's|.*site-packages/||; s/-.*//' | xargs)
    if [ "$changes" != "ebbtide psutil rich typer" ]; then
        echo "expected only ebbtide and its missing dependencies, but these changed: $changes" >&2
        exit 1
    fi
    venv/bin/python - "$engine" "$dockerfile" <<'PYTHON'
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

engine, dockerfile = sys.argv[1:]
for text in requires("ebbtide"):
    need = Requirement(text)
    if not need.marker or need.marker.evaluate({"extra": engine}):
        assert version(need.name) in need.specifier, text
        assert need.name in ("torch", engine) or text in Path(dockerfile).read_text(), text
PYTHON
    venv/bin/ebbtide --help > /dev/null
    uv pip uninstall --quiet "$engine"
done
