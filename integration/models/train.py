"""Trains one of the small hybrids beside this file, with a one-layer MTP head.

python train.py qwen3_5 docs.txt out/ --seconds 100
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

PEAK_RATE, WARM_UP_STEPS, DECAY_SHARE = 4e-3, 40, 0.4
DRAFT_WEIGHT = 0.5
# The prefixes under which engines look for each part of the MTP head.
HEAD_NAMES = {
    "qwen3_5": {
        "merge": "mtp.fc",
        "token_norm": "mtp.pre_fc_norm_embedding",
        "hidden_norm": "mtp.pre_fc_norm_hidden",
        "body": "mtp",
    },
    "nemotron_h": {
        "merge": "mtp.layers.0.eh_proj",
        "token_norm": "mtp.layers.0.enorm",
        "hidden_norm": "mtp.layers.0.hnorm",
        "body.norm_f": "mtp.layers.0.final_layernorm",
        "body": "mtp",
    },
}


class DraftHead(nn.Module):
    """Predicts the token after next, from a hidden state and the next token."""

    def __init__(self, body: Any, norm: type[Any]) -> None:
        super().__init__()
        width = body.config.hidden_size
        self.body, self.merge = body, nn.Linear(2 * width, width, bias=False)
        self.token_norm, self.hidden_norm = norm(width), norm(width)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        merged = self.merge(torch.cat([self.token_norm(embedded), self.hidden_norm(hidden)], -1))
        return self.body(inputs_embeds=merged, use_cache=False).last_hidden_state


def build(kind: str) -> tuple[Any, DraftHead]:
    """An untrained model with the bundled one's config, and its head."""
    folder = Path(__file__).parent / kind
    config, head_config = (transformers.AutoConfig.from_pretrained(folder) for _ in range(2))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if kind == "nemotron_h":
        head_config.layers_block_type = config.mtp_layers_block_type
        return model, DraftHead(nemotron.NemotronHModel(head_config), nemotron.NemotronHRMSNorm)

    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # a long memory, as released checkpoints have
            parameter.data = torch.logspace(-3.5, -1, len(parameter)).expm1().log()
    head_config.layer_types, head_config.num_hidden_layers = ["full_attention"], 1
    return model, DraftHead(qwen.Qwen3_5TextModel(head_config), qwen.Qwen3_5RMSNorm)


def losses(model: Any, head: DraftHead, ids: Tensor) -> list[Tensor]:
    hidden = model.base_model(ids[:, :-2], use_cache=False).last_hidden_state
    draft = head(model.get_input_embeddings()(ids[:, 1:-1]), hidden)
    pairs = (hidden, ids[:, 1:-1]), (draft, ids[:, 2:])
    return [F.cross_entropy(model.lm_head(states).mT, targets) for states, targets in pairs]


def train(model: Any, head: DraftHead, windows: Tensor, batch: int, seconds: float) -> None:
    parameters = [*model.parameters(), *head.parameters()]
    groups = [
        {"params": [p for p in parameters if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    start, step = time.monotonic(), 0
    while (left := 1 - (time.monotonic() - start) / seconds) > 0:
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = PEAK_RATE * min(step / WARM_UP_STEPS, 1, left / DECAY_SHARE)
        main, draft = losses(model, head, windows[torch.randint(len(windows), (batch,))])
        (main + DRAFT_WEIGHT * draft).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 1:
            print(f"step {step}: loss {main.item():.3f}, head's loss {draft.item():.3f}")


def save(model: Any, head: DraftHead, names: dict[str, str], folder: Path) -> None:
    model.bfloat16().save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for name, value in head.bfloat16().state_dict().items():
        if "embed" not in name:  # the head shares the model's embedding
            part = next(part for part in names if name.startswith(f"{part}."))
            weights[names[part] + name.removeprefix(part)] = value.cpu().contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=HEAD_NAMES)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--window", type=int, default=1024)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(__file__).parent / options.kind)
    ids = torch.tensor(tokenizer.encode(options.text.read_text()), device=device)
    model, head = (module.to(device) for module in build(options.kind))
    train(model, head, ids.unfold(0, options.window + 2, 1), options.batch, options.seconds)
    save(model, head, HEAD_NAMES[options.kind], options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
