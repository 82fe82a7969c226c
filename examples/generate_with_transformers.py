"""Generates text in transformers, with the recurrent layers on ebbtide's ops.

Takes a Hugging Face ID or a folder, or else uses the bundled small Qwen.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ebbtide

BUNDLED = Path(__file__).resolve().parents[1] / "integration" / "models" / "qwen3_5"

name = sys.argv[1] if sys.argv[1:] else str(BUNDLED)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
ebbtide.patch_transformers(model)

prompt = tokenizer("A function definition is an executable statement", return_tensors="pt")
tokens = model.generate(prompt.input_ids.to(device), max_new_tokens=40, do_sample=False)
print(tokenizer.decode(tokens[0]))
