"""Measures neox8 on a CPU beside PyTorch's fastest setting, and prints Markdown tables.

Every setting of PyTorch has a trial. The fastest then take turns with neox8. A figure is the median
of the rounds with their range, and a round's figure is its median step.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from command import ROOT
from race import Trainer, output_of, race

LARGE = "--shape 125m --samples 1 --tokens 1024 --steps 3"
SMALL = "--shape 14m --samples 4 --tokens 256 --steps 5"
# The update's time does not depend on the batch, and a short one allows for more steps.
UPDATE = "--tokens 32 --steps 7 --optimizer-only"
BF16 = "precision=bfloat16 fp16=null"
INT8 = "quantization.matmul=int8"
TOKENIZER = "EleutherAI/pythia-14m"
# Without these, PyTorch is many times slower in BF16 than in FP32.
HAS_BF16 = not {"avx512_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def build() -> dict[str, str]:
    """The path of each program, by its name."""
    targets = "--release --bin neox8 --bench step --bench matmul --message-format json"
    messages = map(json.loads, output_of(["cargo", "build", *targets.split()]).splitlines())
    return {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}


def script(name: str, arguments: str, *verbatim: object) -> list[str]:
    return [sys.executable, str(ROOT / "benches" / name), *arguments.split(), *map(str, verbatim)]


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.programs = options, scratch, build()

    @cached_property
    def corpus(self) -> str:
        prefix = self.scratch / "text"
        files = ["--input", str(self.options.text), "--output-prefix", str(prefix)]
        output_of([self.programs["neox8"], "preprocess", *files, "--tokenizer", TOKENIZER])
        return f"{prefix}_text_document"

    @cached_property
    def peaks(self) -> dict[str, float]:
        found: dict[str, float] = json.loads(
            output_of([self.programs["matmul"], "--peaks", "--rounds=20"])
        )
        print("\nPeaks in GOP/s: " + ", ".join(f"{k} {v / 1e9:.0f}" for k, v in found.items()))
        return found

    def ours(self, name: str, arguments: str, products: str | None = None) -> Trainer:
        command = [self.programs["step"], "--corpus", self.corpus, *arguments.split()]
        # An arithmetic with no faster instruction of its own is held against FP32's.
        peak = products and max(self.peaks.get(products, 0), self.peaks["FP32"])
        return Trainer(name, command, peak_rate=peak or None)

    def peer(self, name: str, arguments: str) -> Trainer:
        return Trainer(name, script("peer.py", arguments, "--corpus", self.corpus))

    def settings(self, library: str) -> dict[str, str]:
        """PyTorch's settings by name, as the peers' flags."""
        types = {"FP32": ""}
        if HAS_BF16:
            types |= {"BF16 autocast": "--bf16 autocast", "BF16": "--bf16 weights"}
        modes = {"": ""} | ({} if self.options.eager else {", compiled": "--compile default"})
        return {
            f"{library}, {kind}{mode}": f"{flags} {more}"
            for kind, flags in types.items()
            for mode, more in modes.items()
        }

    def pytorch(self, size: str) -> list[Trainer]:
        settings = self.settings("PyTorch").items()
        return [self.peer(name, f"fused {size} {flags}") for name, flags in settings]

    def race(self, title: str, unit: str, ours: list[Trainer], peers: list[Trainer]) -> None:
        race(title, unit, ours, peers, self.options.rounds)


def large(bench: Bench) -> None:
    ours = [
        bench.ours("neox8, FP16", LARGE, "FP32"),
        bench.ours("neox8, BF16", f"{LARGE} {BF16}", "BF16"),
        bench.ours("neox8, INT8 in FP16", f"{LARGE} {INT8}", "INT8"),
        bench.ours("neox8, INT8 in BF16", f"{LARGE} {INT8} {BF16}", "INT8"),
    ]
    eight_bits = bench.peer("PyTorch, FP32, bitsandbytes", f"bitsandbytes {LARGE}")
    bench.race("125M, 1 x 1024", "tokens", ours, [*bench.pytorch(LARGE), eight_bits])


def small(bench: Bench) -> None:
    ours = [bench.ours("neox8, FP16", SMALL), bench.ours("neox8, BF16", f"{SMALL} {BF16}")]
    bench.race("pythia-14m, 4 x 256", "tokens", ours, bench.pytorch(SMALL))


def chat(bench: Bench, recipe: str) -> None:
    command = script("chat_step.py", f"neox8 {recipe}", "--neox8", bench.programs["neox8"])
    settings = bench.settings("trl").items()
    peers = [Trainer(name, script("chat_step.py", f"trl {recipe} {it}")) for name, it in settings]
    bench.race(f"SmolLM2-135M, `{recipe}`", "examples", [Trainer("neox8", command)], peers)


def optimizer(bench: Bench) -> None:
    formats = {
        "FP16, corrected, 8-bit": "",
        "BF16, stochastic, 8-bit": BF16,
        "FP32, 8-bit": "precision=fp32 fp16=null",
        "FP16, corrected, 4-bit": "quantization.state=4bit",
        "FP16, master, `8bit-bnb`": "quantization.weights=master quantization.state=8bit-bnb",
    }
    rows = [bench.ours(name, f"{UPDATE} {settings}") for name, settings in formats.items()]
    rows.append(bench.peer("PyTorch, after `clip_grad_norm_`", f"fused {UPDATE} --clip"))
    fused = bench.peer("PyTorch, FP32, fused AdamW", f"fused {UPDATE}")
    bench.race("The optimizer alone", "steps", rows, [fused])


def variants(bench: Bench, settings: dict[str, str]) -> None:
    ours = [bench.ours(name, f"{LARGE} {overrides}") for name, overrides in settings.items()]
    bench.race("125M, 1 x 1024", "tokens", ours, [bench.ours("FP16", LARGE)])


def int8(bench: Bench) -> None:
    switchback = f"{INT8} quantization.int8.weight_gradient=float"
    variants(bench, {"INT8": INT8, "INT8 but for weights' gradients": switchback})


def threads(bench: Bench) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("`threads` needs two cores; leave it out with --only")
    one, two = bench.ours("One thread", LARGE), bench.ours("Two threads", LARGE)
    one.threads, two.threads = 1, 2
    bench.race("125M, 1 x 1024", "tokens", [two], [one])


def memory(bench: Bench) -> None:
    """Memory does not drift with the machine's load, so one turn will do."""
    steps = {"`bnb_125M.yml`'s own": "--samples 4 --tokens 2048 checkpoint_activations=true"}
    for length in [512, 1024, 2048, 4096, 8192]:
        steps[f"Two layers, 1 x {length}"] = f"--tokens {length} num_layers=2"
    print("\n| Step | MiB |\n|---|---|")
    for name, arguments in steps.items():
        trainer = bench.ours(name, f"--steps 1 {arguments}")
        trainer.take_turn()
        print(f"| {name} | {trainer.mib():,.0f} |", flush=True)


TABLES = {
    "125m": large,
    "14m": small,
    "finetune": lambda bench: chat(bench, "finetune"),
    "lora": lambda bench: chat(bench, "lora"),
    "optimizer": optimizer,
    "int8": int8,
    "lean": lambda bench: variants(bench, {"`lean`": "recipe=lean"}),
    "threads": threads,
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="the tables")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each trainer gets")
    parser.add_argument("--text", type=Path, default=ROOT / "docs", help="what to train on")
    parser.add_argument("--eager", action="store_true", help="leave out `torch.compile`")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not HAS_BF16:
        print("This CPU has no BF16 instructions, so PyTorch runs in FP32 alone.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for name in options.only:
            TABLES[name](bench)


if __name__ == "__main__":
    main()
