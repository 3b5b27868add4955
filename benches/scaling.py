"""Checks how neox8 scales on the CPU, on Linux, and fails if a figure is over its bound.

Ten times the corpus or the steps may take ten times as long, with a tenth more for noise, and 5%
more memory. The last of 1000 steps may hold 5% more than the tenth. A save may add a tenth. An
index of ten million documents must give its first step within 30 s. Of several rounds the quickest
counts. It writes 2 GB to the temporary folder.

Memory is the process's peak resident size. Two runs of the small model are compared by the
allocator's count instead, as one command's resident size varies by a seventh from run to run.
"""

import argparse
import itertools
import json
import os
import random
import shlex
import string
import struct
import subprocess
import tempfile
import time
from array import array
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, Neox8

LINEAR, FLAT, SAVING, START_SECONDS = 11.0, 1.05, 1.1, 30.0
DOCUMENTS, WORDS_EACH, STEPS = 5_000, 800, 100
INDEX_DOCUMENTS = 10_000_000
BLOCK = 10_000


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    megabytes: float


class Process:
    """A command that has started, with its messages in a file."""

    def __init__(self, neox8: Neox8, arguments: list[object], folder: Path) -> None:
        self.command = [neox8.binary, *map(str, arguments)]
        self.log = folder / "log"
        self.start = time.perf_counter()
        with self.log.open("w") as log:
            self.child = subprocess.Popen(self.command, stdout=log, stderr=log)

    def failure(self) -> SystemExit:
        return SystemExit(f"`{shlex.join(self.command)}` failed:\n{self.log.read_text()}")

    def cost(self) -> Cost:
        """That of the whole command."""
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode != 0:
            raise self.failure()
        return Cost(time.perf_counter() - self.start, usage.ru_maxrss * 1024 / 1e6)

    def cost_of_first_step(self, run: Path) -> Cost:
        """That of training up to its first row of metrics, where it is stopped."""
        try:
            while not (peaks := peaks_by_step(run)):
                if self.child.poll() is not None:
                    raise self.failure()
                time.sleep(0.01)
            return Cost(time.perf_counter() - self.start, peaks[1])
        finally:
            self.child.kill()
            self.child.wait()


def peaks_by_step(run: Path) -> dict[int, float]:
    metrics = run / "metrics.jsonl"
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    rows = map(json.loads, whole_lines)
    return {row["step"]: row["peak_bytes"] / 1e6 for row in rows if "peak_bytes" in row}


def allocated(run: Path) -> float:
    """The most that was in use at once, in MB."""
    peaks: dict[str, int] = json.loads((run / "run.json").read_text())["phase_peak_bytes"]
    return max(peaks.values()) / 1e6


def write_corpus(path: Path, documents: int) -> None:
    draw = random.Random(0)
    letters = string.ascii_lowercase
    words = ["".join(draw.choices(letters, k=draw.randint(2, 8))) for _ in range(20_000)]
    with path.open("w") as file:
        for _ in range(documents):
            print(json.dumps({"text": " ".join(draw.choices(words, k=WORDS_EACH))}), file=file)


def write_pair(prefix: Path, documents: int) -> None:
    """Documents of about 1000 tokens, all zero, in a file that takes no room. It is written a block
    at a time, because a child's peak memory starts from that of this script."""
    lengths = array("i", random.Random(0).choices(range(1, 2000), k=BLOCK))
    *offsets, block_bytes = itertools.accumulate((2 * length for length in lengths), initial=0)
    blocks = documents // BLOCK
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        index.writelines([lengths] * blocks)
        for block in range(blocks):
            index.write(array("q", (block * block_bytes + offset for offset in offsets)))
        for start in range(0, documents + 1, BLOCK):
            index.write(array("q", range(start, min(start + BLOCK, documents + 1))))
    with prefix.with_suffix(".bin").open("wb") as data:
        data.truncate(blocks * block_bytes)


@dataclass
class Bench:
    neox8: Neox8
    folder: Path
    rounds: int
    misses: int = 0

    def check(self, what: str, figures: str, value: float, bound: float) -> None:
        self.misses += value > bound
        verdict = "" if value <= bound else ", MISSED"
        print(f"| {what} | {figures} | {value:.2f} | {bound:g}{verdict} |", flush=True)

    def check_ratio(self, what: str, before: float, after: float, unit: str, bound: float) -> None:
        self.check(what, f"{before:.1f} to {after:.1f} {unit}", after / before, bound)

    def check_tenfold(self, what: str, small: Cost, large: Cost) -> None:
        self.check_ratio(f"{what}: time", small.seconds, large.seconds, "s", LINEAR)
        self.check_ratio(f"{what}: memory", small.megabytes, large.megabytes, "MB", FLAT)

    def check_runs(self, what: str, small: tuple[Cost, Path], large: tuple[Cost, Path]) -> None:
        self.check_ratio(f"{what}: time", small[0].seconds, large[0].seconds, "s", LINEAR)
        self.check_ratio(f"{what}: allocated", allocated(small[1]), allocated(large[1]), "MB", FLAT)

    def preprocess(self, name: str, documents: int) -> Cost:
        corpus = self.folder / f"{name}.jsonl"
        write_corpus(corpus, documents)
        flags = ["--input", corpus, "--output-prefix", self.folder / name, "--tokenizer", "bytes"]
        arguments: list[object] = ["preprocess", *flags]
        costs = []
        for _ in range(self.rounds):
            # A round must not wait for the disk to take the corpus, or the round before.
            for output in self.folder.glob(f"{name}_*"):
                output.unlink()
            os.sync()
            costs.append(Process(self.neox8, arguments, self.folder).cost())
        return min(costs)

    def start_training(self, data: str, steps: int) -> tuple[Process, Path]:
        run = Path(tempfile.mkdtemp(dir=self.folder))
        arguments: list[object] = ["train", ROOT / "benches/small.yml", "--device", "cpu"]
        arguments += ["--data", self.folder / data, "--tokenizer", "bytes", "--out", run]
        for setting in [f"train_iters={steps}", "precision=fp16", "use_bnb_optimizer=true"]:
            arguments += ["--set", setting]
        return Process(self.neox8, arguments, self.folder), run

    def train(self, data: str, steps: int) -> tuple[Cost, Path]:
        started = (self.start_training(data, steps) for _ in range(self.rounds))
        return min((process.cost(), run) for process, run in started)

    def big_step(self, *flags: object) -> float:
        """The peak of a step that is so short that its activations cannot hide a save."""
        arguments: list[object] = ["train", ROOT / "configs/bnb_125M.yml", "--device", "cpu"]
        arguments += ["--data", self.folder / "small_text_document", "--tokenizer", "bytes", *flags]
        for setting in ["train_iters=1", "eval_iters=0", "seq_length=8"]:
            arguments += ["--set", setting]
        arguments += ["--set", "make_vocab_size_divisible_by=50304"]
        return Process(self.neox8, arguments, self.folder).cost().megabytes

    def run(self) -> None:
        print("| Check | Figures | Value | Bound |\n|---|---|---|---|")
        small, large = self.preprocess("small", DOCUMENTS), self.preprocess("large", 10 * DOCUMENTS)
        self.check_tenfold("`preprocess`, ten times the corpus", small, large)

        short = self.train("large_text_document", STEPS)
        of_small = self.train("small_text_document", STEPS)
        self.check_runs("`train`, ten times the corpus", of_small, short)
        long = self.train("large_text_document", 10 * STEPS)
        self.check_runs("`train`, ten times the steps", short, long)
        peaks = peaks_by_step(long[1])
        self.check_ratio("Memory, step 10 to step 1000", peaks[10], peaks[10 * STEPS], "MB", FLAT)

        without, saving = self.big_step(), self.big_step("--out", self.folder / "saved")
        self.check_ratio("Memory, 125M without and with a save", without, saving, "MB", SAVING)

        write_pair(self.folder / "index", INDEX_DOCUMENTS)
        process, run = self.start_training("index", 320_000)
        first = process.cost_of_first_step(run)
        what = "Seconds to the first step of 320,000, over ten million documents"
        self.check(what, f"{first.megabytes:.1f} MB", first.seconds, START_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.neox8, Path(folder), args.rounds)
        bench.run()
    if bench.misses:
        raise SystemExit(f"{bench.misses} figures are over their bounds")


if __name__ == "__main__":
    main()
