"""Runs lm-evaluation-harness through vLLM with ebbtide, on two tasks that need no download.

Needs `pip install lm-eval`. Takes a Hugging Face ID or a folder, or else uses the bundled small
Qwen. A second argument adds to the engine's options, as in
`max_model_len=4096,attention_backend=None` for stock vLLM.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lm_eval
from datasets import Dataset
from lm_eval.utils import make_table, simple_parse_args_string

BUNDLED = Path(__file__).resolve().parents[1] / "integration" / "models" / "qwen3_5"
WORDS, ANSWER_WORDS = 60, 2


def passages(**_: object) -> dict[str, Dataset]:
    """The openings of Python's help topics."""
    texts = sorted(text.split()[:WORDS] for text in topics.values())
    pairs = [(words[:-ANSWER_WORDS], words[-ANSWER_WORDS:]) for words in texts]
    rows = [{"start": " ".join(start), "end": " ".join(end)} for start, end in pairs]
    return {"test": Dataset.from_list(rows)}


LOCAL = {"custom_dataset": passages, "test_split": "test"}
TASKS = [
    {  # Scoring a given text runs only prefill.
        **LOCAL,
        "task": "help_perplexity",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "start",
    },
    {  # Generating runs decode too.
        **LOCAL,
        "task": "help_completion",
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "end",
        "generation_kwargs": {"until": [], "max_gen_toks": 24, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
]


def evaluate(engine: str, **options: object) -> dict[str, Any]:
    return lm_eval.simple_evaluate(engine, options, TASKS, bootstrap_iters=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(BUNDLED))
    parser.add_argument("engine_options", nargs="?", default="", type=simple_parse_args_string)
    given = parser.parse_args()
    # The harness never stops the engine, and Python would wait at exit for its process.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    options = {"pretrained": given.model, "attention_backend": "ebbtide", "max_model_len": 1024}
    print(make_table(evaluate("vllm", **options | given.engine_options)))
