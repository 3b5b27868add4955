"""Fine-tunes published models in less memory, and compares the held-out loss with FP32 AdamW's.

Each run takes the `finetune` recipe's settings, and steps of one sample of 256 tokens. Prints a
Markdown table, and fails if a target is missed. Both files hold a JSON object with `text` on each
line.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from command import Neox8

WINDOW = 256
COMMON = ["train_batch_size=1", "split=1,0,0", "eval_iters=0", "checkpoint_activations=false"]
REFERENCE = ("finetune", ["precision=fp32", "fp16=null", "use_bnb_optimizer=false"])
# A recipe with its overrides, and the most by which its loss may pass the reference's.
SETUPS = {
    "Update in the backward pass": (("finetune", ["quantization.update=in_backward"]), 0.002),
    "`lean`": (("lean", []), 0.01),
}


def evaluate(options: argparse.Namespace, model: object) -> float:
    data = ["--data", options.held_out, "--max-samples", options.windows]
    settings = ["--seq-length", WINDOW, "--precision", "fp32", "--json"]
    return float(json.loads(options.neox8("eval", model, *data, *settings))["loss"])


def fine_tune(options: argparse.Namespace, setup: tuple[str, list[str]], seed: int) -> float:
    recipe, own = setup
    settings = [*COMMON, *own, f"train_iters={options.steps}", f"seed={seed}", "no_save_optim=true"]
    with tempfile.TemporaryDirectory() as folder:
        job = ["--from", options.model, "--data", options.data, "--out", folder]
        options.neox8("train", f"--recipe={recipe}", *job, *(f"--set={it}" for it in settings))
        return evaluate(options, folder)


def row(name: str, losses: list[float], gap: str = "") -> None:
    print(f"| {name} | {', '.join(f'{loss:.4f}' for loss in losses)} | {gap} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the text to train on")
    parser.add_argument("held_out", type=Path, help="the text to score")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--windows", type=int, default=64, help="held-out samples to score")
    Neox8.add_option(parser)
    options = parser.parse_args()

    seeds, missed = range(1, options.seeds + 1), False
    print(f"| {options.model} | Loss by seed | Mean against FP32 |\n|---|---|---|")
    row("Before", [evaluate(options, options.model)])
    reference = [fine_tune(options, REFERENCE, seed) for seed in seeds]
    row("FP32, 32-bit AdamW", reference)
    for name, (setup, bound) in SETUPS.items():
        losses = [fine_tune(options, setup, seed) for seed in seeds]
        gap = mean(losses) / mean(reference) - 1
        row(name, losses, f"{gap:+.2%}")
        missed |= not gap <= bound
    sys.exit(missed)


if __name__ == "__main__":
    main()
