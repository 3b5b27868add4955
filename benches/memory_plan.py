"""Holds `neox8 plan` against the peak memory of real `neox8 train` runs, on Linux.

Each run builds its model, takes a few steps, evaluates and saves. On the CPU the peak is the
largest resident set of any rank, as the kernel reports it; on a GPU it is what the allocator
reserved. Where the allocator leaves gaps depends on the threads' timing, so a row has the median of
several runs, and their range. The rows with several ranks need a build with MPI. The exit status is
1 if a plan is more than 10% from that median.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, Neox8

TOLERANCE = 0.10
MIB = 1 << 20

# Pythia's layers, width and heads.
SHAPES = {
    "14M": (6, 128, 4),
    "31M": (6, 256, 8),
    "70M": (6, 512, 8),
    "160M": (12, 768, 12),
    "410M": (24, 1024, 16),
}
FORMATS = {
    "FP32": "fp16=null quantization.state=32bit",
    "FP16, 32-bit": "quantization.state=32bit quantization.weights=master",
    "FP16, 8-bit": "",
    "BF16, 8-bit": "fp16=null precision=bfloat16",
}
VARIANTS = {
    "": "gpt_j_residual=true",
    "tied": "no_weight_tying=false pos_emb=learned hidden_dropout=0.1",
    "Llama": "norm=rmsnorm activation=swiglu num_kv_heads=2 intermediate_size=6144",
}
LAYOUTS = {
    "": "",
    "replicas": "zero_optimization.stage=0",
    "at ZeRO 1": "zero_optimization.stage=1",
    "at ZeRO 2": "zero_optimization.stage=2",
    "tensor-parallel": "model_parallel_size=2",
}
SHORT_RUN = "train_iters=2 eval_iters=1 split=8,1,1 fp16.initial_scale_power=8"


@dataclass(frozen=True)
class Case:
    shape: str
    formats: str
    accumulation: int
    micro: int
    length: int
    recompute: bool
    variant: str = ""
    ranks: int = 1
    layout: str = ""
    has_completions: bool = False

    @property
    def name(self) -> str:
        batch = f"{self.accumulation}x{self.micro}x{self.length}"
        model = f"{self.shape} {self.variant}".strip()
        model += ", completions" if self.has_completions else ""
        model += f", {self.ranks} {self.layout}" if self.ranks > 1 else ""
        return f"{model}, {self.formats} | {batch}{'*' if self.recompute else ''}"

    def flags(self) -> list[str]:
        layers, hidden, heads = SHAPES[self.shape]
        settings = (
            f"{SHORT_RUN} num_layers={layers} hidden_size={hidden} num_attention_heads={heads} "
            f"seq_length={self.length} train_micro_batch_size_per_gpu={self.micro} "
            f"gradient_accumulation_steps={self.accumulation} "
            f"checkpoint_activations={str(self.recompute).lower()} "
            f"{FORMATS[self.formats]} {VARIANTS[self.variant]} {LAYOUTS[self.layout]}"
        )
        return [word for setting in settings.split() for word in ("--set", setting)]


CASES = [
    Case("14M", "FP16, 8-bit", 1, 4, 512, recompute=False),
    Case("14M", "FP32", 1, 1, 2048, recompute=True),
    Case("31M", "BF16, 8-bit", 2, 1, 1024, recompute=False),
    Case("70M", "FP16, 32-bit", 1, 1, 1024, recompute=False),
    Case("70M", "FP16, 8-bit", 1, 2, 128, recompute=True),
    Case("160M", "FP16, 8-bit", 1, 1, 1024, recompute=True),
    Case("160M", "FP32", 1, 1, 256, recompute=False),
    Case("410M", "FP16, 8-bit", 1, 1, 256, recompute=False),
    Case("31M", "FP16, 8-bit", 1, 2, 768, recompute=False, variant="tied"),
    Case("70M", "FP32", 2, 1, 384, recompute=True),
    Case("160M", "BF16, 8-bit", 1, 1, 512, recompute=False, variant="Llama"),
    Case("410M", "BF16, 8-bit", 1, 1, 128, recompute=True),
    Case("14M", "FP16, 8-bit", 1, 4, 256, recompute=False, has_completions=True),
    Case("70M", "FP16, 8-bit", 1, 4, 256, recompute=False, has_completions=True),
    Case("14M", "FP16, 8-bit", 1, 2, 256, recompute=False, ranks=2, layout="replicas"),
    Case("14M", "FP16, 8-bit", 1, 2, 256, recompute=False, ranks=2, layout="at ZeRO 1"),
    Case("31M", "BF16, 8-bit", 2, 1, 256, recompute=True, ranks=2, layout="at ZeRO 2"),
    Case("70M", "FP32", 1, 1, 128, recompute=False, ranks=4, layout="at ZeRO 2"),
    Case("70M", "FP16, 8-bit", 1, 1, 256, recompute=False, ranks=2, layout="tensor-parallel"),
    Case("160M", "FP16, 8-bit", 1, 1, 512, recompute=False, ranks=2, layout="at ZeRO 1"),
]


def write_completions(path: Path) -> None:
    """Prompts of 20 to 60 words, with answers of 2 to 6."""
    words, draw = (ROOT / "README.md").read_text(encoding="utf-8").split(), random.Random(1)

    def text(least: int, most: int) -> str:
        return " ".join(draw.choices(words, k=draw.randint(least, most)))

    records = ({"prompt": text(20, 60), "completion": text(2, 6)} for _ in range(300))
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")


def peak_resident_bytes(command: list[str]) -> int:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            log.seek(0)
            raise SystemExit(f"`neox8 train` failed:\n{log.read()}")
    return usage.ru_maxrss * 1024


def measure(command: list[str], device: str) -> int:
    with tempfile.TemporaryDirectory() as out:
        resident = peak_resident_bytes([*command, "--out", out])
        if device in ("cpu", "cube-cpu"):
            return resident
        reserved: dict[str, int] = json.loads(Path(out, "run.json").read_text())["measured"]
        return sum(reserved.values())


def check(neox8: Neox8, case: Case, common: list[str], device: str, runs: int) -> bool:
    """Prints the case's row, and says whether its plan is close enough."""
    flags = [*common, *case.flags(), "--device", device]
    plan = json.loads(neox8("plan", *flags, "--ranks", case.ranks, "--json"))
    launcher = ["mpirun", "--oversubscribe", "-n", str(case.ranks)] if case.ranks > 1 else []
    peaks = [measure([*launcher, neox8.binary, "train", *flags], device) / MIB for _ in range(runs)]
    planned: float = plan["peak_bytes"] / MIB
    measured = statistics.median(peaks)
    error = planned / measured - 1
    spread = f"{min(peaks):,.0f}-{max(peaks):,.0f}"
    sizes = f"{planned:,.0f} | {measured:,.0f} ({spread}) | {error:+.1%}"
    print(f"| {case.name} | {sizes} |", flush=True)
    return abs(error) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-14m")
    parser.add_argument("--runs", type=int, default=5, help="for each row")
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="rows, counted from 1")
    options = parser.parse_args()
    cases = [case for row, case in enumerate(CASES, 1) if not options.only or row in options.only]
    if not cases:
        parser.error(f"--only takes rows from 1 to {len(CASES)}")

    print("| Model and formats | Step | Plan, MiB | Peak, MiB | Error |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # Which text it is makes no difference to memory.
        prefix, tokenizer = Path(scratch, "docs"), ["--tokenizer", options.tokenizer]
        options.neox8("preprocess", "--input", ROOT / "docs", "--output-prefix", prefix, *tokenizer)
        write_completions(examples := Path(scratch, "examples.jsonl"))
        common = [str(ROOT / "configs/bnb_125M.yml"), *tokenizer, "--data"]
        data = {False: f"{prefix}_text_document", True: str(examples)}
        close = [
            check(
                options.neox8,
                case,
                [*common, data[case.has_completions]],
                options.device,
                options.runs,
            )
            for case in cases
        ]
    if not all(close):
        raise SystemExit(f"{close.count(False)} of the plans are more than {TOLERANCE:.0%} off")


if __name__ == "__main__":
    main()
