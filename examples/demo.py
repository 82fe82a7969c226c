"""Parity and speed on the bundled small Qwen. `make demo` runs this."""

import subprocess
import sys
from pathlib import Path

import torch

MODEL = Path(__file__).resolve().parents[1] / "integration" / "models" / "qwen3_5"


def ebbtide(*arguments: str) -> None:
    print("\n$ ebbtide", *arguments, flush=True)
    if code := subprocess.run([sys.executable, "-m", "ebbtide", *arguments]).returncode:
        sys.exit(code)


parity = ("parity", f"--model={MODEL}", "--longest-prompt=500")
if torch.cuda.is_available():
    print(
        "Serving the bundled model in vLLM, with and without ebbtide. vLLM's first start is slow."
    )
    ebbtide(*parity, "--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.1")
    print("That model is too small to time, so these are the layers of Qwen3.5-9B.")
    ebbtide("bench", "deferred", "--quick")
else:
    print("No GPU was found, so there is no speed to show.")
    print("Checking parity in transformers, on the ops' CPU implementation.")
    ebbtide(*parity, "--engine=transformers", "--tokens=8000")
