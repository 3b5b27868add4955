"""Fine-tunes a published model, in full and with LoRA, in neox8 and in transformers with peft, and
prints the speed, the peak memory and the held-out loss of each as a Markdown table.

neox8 runs its shipped configs. PyTorch takes the same batches at the same learning rates in FP32,
with its default attention and fused AdamW, each time in a process of its own. Speed is that of the
median step. Both files hold a JSON object with `text` on each line.
"""

import argparse
import json
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from command import Neox8
from finetune import WINDOW, Peer, Replay, fixed_recipe
from peft import LoraConfig, get_peft_model

# A process has its peak within these, once the optimizer has its state.
STEPS_FOR_MEMORY = 3
FLOAT_BASE = ["--set", "quantization.lora.base=float"]
KEPT_ACTIVATIONS = ["--set", "checkpoint_activations=false"]
RECOMPUTED = ["--set", "checkpoint_activations=true"]


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    loss: float | None

    def show(self, trainer: str) -> None:
        loss = "" if self.loss is None else f"{self.loss:.5f}"
        speed, peak = self.tokens_per_second, self.peak_bytes / 2**20
        print(f"| {trainer} | {speed:,.0f} | {peak:,.0f} | {loss} |", flush=True)


def run_neox8(options: argparse.Namespace, run: Path, job: list[object], steps: int) -> Result:
    options.neox8("train", *job, "--out", run, "--device=cpu", f"--set=exit_interval={steps}")
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    speed = statistics.median([row["tokens_per_s"] for row in rows if "loss" in row][1:])
    peak = sum(json.loads((run / "run.json").read_text())["measured"].values())
    if steps < options.steps:
        return Result(speed, peak, None)
    data = ["--data", options.held_out, "--max-samples", options.windows, "--seq-length", WINDOW]
    return Result(speed, peak, json.loads(options.neox8("eval", run, *data, "--json"))["loss"])


def run_peer(options: argparse.Namespace, replay: Replay, recomputes: bool) -> Result:
    peer = Peer(options.model, attention="sdpa")
    if recomputes:
        peer.model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora := replay.config.get("quantization", {}).get("lora"):
        settings = LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear")
        peer.model = get_peft_model(peer.model, settings)
    seconds = peer.train(replay, STEPS_FOR_MEMORY if recomputes else options.steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    speed = replay.batches[0, :, 1:].numel() / statistics.median(seconds[1:])
    loss = None if recomputes else peer.held_out_loss(options.held_out, options.windows)
    return Result(speed, peak, loss)


def compare(options: argparse.Namespace, recipe: str, variants: dict[str, list[str]]) -> None:
    """The first of neox8's `variants` is the one that PyTorch follows."""
    job: list[object] = [*fixed_recipe(recipe), "--from", options.model]
    job += ["--data", options.train, "--set", f"train_iters={options.steps}"]
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, flags) in enumerate(variants.items()):
            steps = STEPS_FOR_MEMORY if flags == RECOMPUTED else options.steps
            run_neox8(options, Path(folder) / str(number), [*job, *flags], steps).show(name)
        replay = Replay.of(options.neox8, Path(folder) / "0", job, options.model, options.train)
    for name, recomputes in [("PyTorch", False), ("PyTorch, gradient checkpointing", True)]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(run_peer, options, replay, recomputes).result().show(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--train", type=Path, required=True, help="JSON Lines to train on")
    parser.add_argument("--held-out", type=Path, required=True, help="JSON Lines to evaluate on")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--windows", type=int, default=16, help=f"held out, of {WINDOW} tokens")
    options = parser.parse_args()

    print(f"| {options.model} | Tokens/s | Peak, MiB | Held-out loss |\n|---|---|---|---|")
    compare(options, "finetune", {"Full: neox8": [], "neox8, recomputing": RECOMPUTED})
    adapters = {"LoRA: neox8": [], "neox8, float base": FLOAT_BASE}
    adapters["The same, not recomputing"] = FLOAT_BASE + KEPT_ACTIVATIONS
    compare(options, "lora", adapters)


if __name__ == "__main__":
    main()
