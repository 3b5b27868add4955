"""Holds a published model in INT8, and LoRA over it, against their targets on a CPU. Prints a
Markdown table, and fails if one is missed. Both files hold a JSON object with `text` on each line.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from command import Neox8
from finetune import WINDOW, Peer, fixed_recipe
from generate import PROMPT, time_neox8
from peft import PeftModel

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.neox8: Neox8 = options.neox8
        self.missed = False

    def row(self, what: str, ours: str, against: str, value: str, target: str, met: bool) -> None:
        verdict = "" if met else ", MISSED"
        print(f"| {what} | {ours} | {against} | {value} | {target}{verdict} |", flush=True)
        self.missed |= not met

    def gap(self, what: str, ours: float, against: float, bound: float) -> None:
        met = abs(ours - against) <= bound
        figures = f"{ours:.5f}", f"{against:.5f}", f"{ours - against:+.5f}"
        self.row(what, *figures, f"within {bound}", met)

    def share(self, what: str, ours: float, against: float, bound: float) -> None:
        figures = f"{ours / 2**20:,.1f}", f"{against / 2**20:,.1f}", f"{ours / against:.3f}"
        self.row(f"{what}, MiB", *figures, f"at most {bound}", ours / against <= bound)

    def loss(self, model: object, precision: str) -> float:
        data = ["--data", self.options.held_out, "--max-samples", self.options.windows]
        settings = ["--seq-length", WINDOW, "--precision", precision, "--device", "cpu", "--json"]
        return float(json.loads(self.neox8("eval", model, *data, *settings))["loss"])

    def peer_loss(self, peer: Peer) -> float:
        return peer.held_out_loss(self.options.held_out, self.options.windows)

    def inference(self) -> None:
        model = self.options.model
        fp32 = self.peer_loss(Peer(model))
        self.gap("Loss in INT8, against transformers in FP32", self.loss(model, "int8"), fp32, 0.02)

        command = [self.neox8.binary, "generate", model, "--precision=int8", "--prompt=a"]
        printed = subprocess.run([*command, "--max-tokens=1"], capture_output=True, text=True)
        sizes = re.search(r"([\d.]+) (\w+) in place of ([\d.]+) (\w+)", printed.stderr)
        if not sizes:
            raise SystemExit(f"`generate` did not give its matrices' sizes:\n{printed.stderr}")
        ours, fp16 = (float(sizes[at]) * UNITS[sizes[at + 1]] for at in [1, 3])
        self.share("The quantised layers, against FP16", ours, fp16, 0.52)

        rates: dict[str, list[float]] = {"int8": [], "fp16": []}
        for precision in [*rates] * self.options.rounds:
            _, tokens, seconds = time_neox8(self.neox8, model, PROMPT, 128, precision)
            rates[precision].append(tokens / seconds)
        ours, fp16 = map(statistics.median, rates.values())
        figures = f"{ours:.1f}", f"{fp16:.1f}", f"{ours / fp16:.2f}"
        self.row("Generating, against FP16, tokens/s", *figures, "over 1", ours > fp16)

    def train(self, recipe: str, run: Path, steps: int, recompute: bool) -> int:
        """The run's peak resident bytes."""
        job = [*fixed_recipe(recipe), "--from", self.options.model, "--out", run]
        job += ["--data", self.options.train, "--device=cpu"]
        settings = [f"--set=train_iters={steps}", f"--set=checkpoint_activations={recompute}"]
        self.neox8("train", *job, *settings)
        return int(sum(json.loads((run / "run.json").read_text())["measured"].values()))

    def lora(self, folder: Path) -> None:
        model, run = self.options.model, folder / "lora"
        peak = self.train("lora", run, self.options.steps, recompute=True)
        before, after = self.loss(model, "fp32"), self.loss(run, "int8")
        what = f"Held-out loss after {self.options.steps} steps of LoRA, against FP32 before"
        figures = f"{after:.5f}", f"{before:.5f}", f"{after - before:+.5f}"
        self.row(what, *figures, "lower", after < before)
        # A run's peak comes in its first steps.
        for recompute, what in [(False, "the full fine-tune's"), (True, "the same, recomputing")]:
            full = self.train("finetune", folder / f"full-{recompute}", 3, recompute)
            self.share(f"LoRA's peak, against {what}", peak, full, 0.4)

        self.neox8("export", run, "--to", folder / "merged")
        merged = self.peer_loss(Peer(str(folder / "merged")))
        self.gap("The merged export in transformers, against the run", merged, after, 0.02)
        self.neox8("export", run, "--to", folder / "adapter", "--adapter")
        peer = Peer(model)
        peer.model = PeftModel.from_pretrained(peer.model, folder / "adapter")
        self.gap("The adapter in peft, against the run", self.peer_loss(peer), after, 0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-160m")
    parser.add_argument("--train", type=Path, required=True, help="JSON Lines to train on")
    parser.add_argument("--held-out", type=Path, required=True, help="JSON Lines to evaluate on")
    parser.add_argument("--steps", type=int, default=20, help="of LoRA; with 0, only inference")
    parser.add_argument("--windows", type=int, default=8, help=f"held out, of {WINDOW} tokens")
    parser.add_argument("--rounds", type=int, default=3, help="turns at generating")
    options = parser.parse_args()

    bench = Bench(options)
    print(f"| {options.model} | INT8 | Against | Result | Target |\n|---|---|---|---|---|")
    bench.inference()
    if options.steps > 0:
        with tempfile.TemporaryDirectory() as folder:
            bench.lora(Path(folder))
    if bench.missed:
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
