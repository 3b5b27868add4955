"""Times PyTorch's training step, and prints one line of JSON.

On a CPU it runs in FP32, or in BF16 if asked to. On a GPU it runs under FP16 autocast with a
gradient scaler. Unlike neox8, it does not clip its gradients, unless asked to.
"""

import argparse
import json
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, GPTNeoXConfig, GPTNeoXForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

VOCAB = 50_304
COMMON: dict[str, Any] = {
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "use_cache": False,
    "attn_implementation": "sdpa",
}
SHAPES: dict[str, dict[str, Any]] = {
    "125m": {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
    },
    "14m": {
        "hidden_size": 128,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "intermediate_size": 512,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
    "1b": {
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "intermediate_size": 8192,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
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


def now(device: str) -> float:
    """The time at which the device has finished all that it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, in the best of ten copies of 1 GiB."""
    source = torch.ones(2**30, dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)

    def copy() -> float:
        started = now(device)
        target.copy_(source)
        return now(device) - started

    return 2 * len(source) / min(copy() for _ in range(10))


def sampler(corpus: str | None, samples: int, length: int) -> Callable[[], torch.Tensor]:
    """Draws batches: windows of a corpus at random offsets, or else random tokens."""
    if corpus is None:
        return lambda: torch.randint(VOCAB, (samples, length))
    stored = bytearray(Path(f"{corpus}.bin").read_bytes())
    windows = torch.frombuffer(stored, dtype=torch.uint16).long().unfold(0, length, 1)
    return lambda: windows[torch.randint(len(windows), (samples,))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizer", choices=["bitsandbytes", "fused"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", choices=["autocast", "weights"], help="on a CPU")
    parser.add_argument("--shape", choices=SHAPES, default="125m")
    parser.add_argument("--samples", type=int, default=1, help="sequences in a step")
    parser.add_argument("--tokens", type=int, default=1024, help="the length of a sequence")
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after one to warm up")
    parser.add_argument("--corpus", help="the prefix of a .bin file of 16-bit tokens to train on")
    parser.add_argument("--compile", metavar="MODE", help="torch.compile the model, in this mode")
    parser.add_argument("--optimizer-only", action="store_true", help="time only the optimizer")
    parser.add_argument("--clip", action="store_true", help="clip by global norm in each step")
    parser.add_argument("--copy", action="store_true", help="also measure the copy bandwidth")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    gpu = args.device == "cuda"
    torch.manual_seed(0)
    config = GPTNeoXConfig(**COMMON, **SHAPES[args.shape])
    with torch.device(args.device):
        model: torch.nn.Module = GPTNeoXForCausalLM(config)
    if args.compile:
        # Traced, transformers builds a mask, with which attention takes twice as long. For a name
        # that it does not know it builds none, and attention is causal without one.
        AttentionInterface.register("unmasked", sdpa_attention_forward)
        config._attn_implementation = "unmasked"
    if args.bf16 == "weights":
        model.bfloat16()
    optimizer = make_optimizer(args.optimizer, model)
    narrow = torch.float16 if gpu else torch.bfloat16
    scaler = torch.amp.GradScaler(enabled=gpu)

    forward = torch.compile(model, mode=args.compile) if args.compile else model
    draw = sampler(args.corpus, args.samples, args.tokens)

    def step() -> float:
        tokens = draw().to(args.device)
        started = now(args.device)
        with torch.autocast(args.device, narrow, enabled=gpu or args.bf16 == "autocast"):
            loss = forward(tokens, labels=tokens).loss
        torch.autograd.backward(scaler.scale(loss))
        if args.optimizer_only:
            started = now(args.device)
        if args.clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seconds = now(args.device) - started
        if not math.isfinite(loss.item()):
            raise SystemExit("the loss is not finite")
        return seconds

    step()
    if args.compile:
        # CUDA graphs are recorded in the third call, and what tuning took is not the step's memory.
        step()
        step()
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    report: dict[str, Any] = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "tokens": args.samples * args.tokens,
        "seconds": [step() for _ in range(args.steps)],
        "peak_bytes": torch.cuda.max_memory_reserved() if gpu else peak_resident_bytes(),
    }
    if args.copy:
        report["copy_bytes_per_s"] = copy_bandwidth(args.device)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
