"""Times PyTorch's training step on the 125M shape, and prints one line of JSON.

It runs in FP32, PyTorch's fastest type on a CPU without AMX. Unlike neox8, it neither clips nor
checks its gradients, unless asked to.
"""

import argparse
import json
import math
import re
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

VOCAB = 50_304
SHAPE: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 2048,
    "rotary_pct": 1.0,
    "use_parallel_residual": False,
    "tie_word_embeddings": False,
    "use_cache": False,
    "attn_implementation": "sdpa",
}


def make_optimizer(name: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    if name == "fused":
        return torch.optim.AdamW(model.parameters(), lr=6e-4, weight_decay=0.0, fused=True)
    # Imported here, so that it adds nothing to the other peer's memory.
    from bitsandbytes.optim import AdamW8bit

    optimizer: torch.optim.Optimizer = AdamW8bit(model.parameters(), lr=6e-4, weight_decay=0.0)
    return optimizer


def peak_resident_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise SystemExit("this system does not report peak resident memory")
    return int(found[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizer", choices=["bitsandbytes", "fused"])
    parser.add_argument("--tokens", type=int, default=1024, help="the length of the one sequence")
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after one to warm up")
    parser.add_argument("--clip", action="store_true", help="clip by global norm in each step")
    args = parser.parse_args()
    torch.manual_seed(0)
    model: torch.nn.Module = GPTNeoXForCausalLM(GPTNeoXConfig(**SHAPE))
    optimizer = make_optimizer(args.optimizer, model)

    steps, updates = [], []
    for _ in range(1 + args.steps):
        tokens = torch.randint(VOCAB, (1, args.tokens))
        started = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        backward_done = time.perf_counter()
        if args.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        updates.append(time.perf_counter() - backward_done)
        optimizer.zero_grad()
        steps.append(time.perf_counter() - started)
        if not math.isfinite(loss.item()):
            raise SystemExit("the loss is not finite")

    report = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "tokens": args.tokens,
        "step_seconds": steps[1:],
        "optimizer_seconds": updates[1:],
        "peak_bytes": peak_resident_bytes(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
