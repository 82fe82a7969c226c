import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

MODELS = Path(__file__).parent / "models"


def shapes(folder):
    return {name: value.shape for name, value in load_file(folder / "model.safetensors").items()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h"])
def test_the_trainer_writes_the_bundled_layout(kind, tmp_path):
    command = [sys.executable, MODELS / "train.py", kind, MODELS / "train.py", tmp_path]
    subprocess.run([*command, "--seconds=1", "--batch=1", "--window=16"], check=True)
    assert shapes(tmp_path) == shapes(MODELS / kind)
