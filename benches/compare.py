"""Measures the training step against each of its targets on a CPU, and prints a Markdown table.

Every measurement is a process of its own. Those of speed take turns, and each keeps its best round.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

MIB = 2**20
LENGTHS = [512, 1024, 2048, 4096, 8192]


@dataclass(frozen=True)
class Job:
    program: str
    arguments: str
    threads: int | None = None

    def run(self) -> str:
        command = ["cargo", "bench", "--quiet", "--bench", self.program, "--"]
        if self.program == "peer":
            command = [sys.executable, str(Path(__file__).with_name("peer.py"))]
        command += self.arguments.split()
        threads = {"RAYON_NUM_THREADS": str(self.threads)} if self.threads else {}
        done = subprocess.run(command, env=os.environ | threads, stdout=subprocess.PIPE, text=True)
        if done.returncode != 0:
            raise SystemExit(f"`{shlex.join(command)}` failed with status {done.returncode}")
        return done.stdout.splitlines()[-1]


class Results:
    """The last line that each job printed, in each of its rounds."""

    def __init__(self) -> None:
        self.lines: dict[Job, list[str]] = {}

    def measure(self, job: Job) -> None:
        line = job.run()
        print(f"{job}: {line}", file=sys.stderr)
        self.lines.setdefault(job, []).append(line)

    def seconds(self, job: Job) -> float:
        return float(min(min(json.loads(line)["seconds"]) for line in self.lines[job]))

    def highest(self, job: Job, key: str) -> float:
        return float(max(json.loads(line)[key] for line in self.lines[job]))

    def tokens_per_s(self, job: Job) -> float:
        return self.highest(job, "tokens") / self.seconds(job)

    def mib(self, job: Job) -> float:
        return self.highest(job, "peak_bytes") / MIB


LARGE = "--shape 125m --samples 1 --tokens 1024 --steps 1"
SMALL = "--shape 14m --samples 4 --tokens 256 --steps 3"
OURS = Job("step", LARGE)
INT8 = Job("step", f"{LARGE} quantization.matmul=int8")
SWITCHBACK = Job("step", f"{INT8.arguments} quantization.int8.weight_gradient=float")
LEAN = Job("step", f"{LARGE} recipe=lean")
BITSANDBYTES = Job("peer", f"bitsandbytes {LARGE}")
FUSED = Job("peer", f"fused {LARGE}")
AUTOCAST = Job("peer", f"fused {LARGE} --bf16 autocast")
ALL_BF16 = Job("peer", f"fused {LARGE} --bf16 weights")
OURS_SMALL = Job("step", SMALL)
FUSED_SMALL = Job("peer", f"fused {SMALL}")
ONE_THREAD = replace(OURS, threads=1)
CORES = len(os.sched_getaffinity(0))
# On two cores, that has been measured already.
DEFAULT_IS_TWO = CORES == 2 and "RAYON_NUM_THREADS" not in os.environ
TWO_THREADS = OURS if DEFAULT_IS_TWO else replace(OURS, threads=2)
PEAK = Job("matmul", "--rounds 1")
STOCK = Job("step", "--samples 4 --tokens 2048 --steps 1 checkpoint_activations=true")
BY_LENGTH = [Job("step", f"--tokens {length} --steps 1 num_layers=2") for length in LENGTHS]


def at_least(ratio: float, target: float) -> str:
    return f"{ratio:.2f} | at least {target} | {'yes' if ratio >= target else 'no'}"


def at_most(ratio: float, target: float) -> str:
    return f"{ratio:.2f} | at most {target} | {'yes' if ratio <= target else 'no'}"


def speed(results: Results, title: str, ours: Job, other: Job, target: float) -> str:
    if results.highest(ours, "parameters") != results.highest(other, "parameters"):
        raise SystemExit(f"{title}: the two built models of different sizes")
    mine, theirs = results.tokens_per_s(ours), results.tokens_per_s(other)
    return f"{title}, tokens/s | {mine:,.0f} | {theirs:,.0f} | {at_least(mine / theirs, target)}"


def large(results: Results) -> Iterator[str]:
    yield speed(results, "125M, 1 x 1024, against bitsandbytes", OURS, BITSANDBYTES, 1.6)
    yield speed(results, "125M, 1 x 1024, against fused AdamW", OURS, FUSED, 1.1)
    ours, theirs = results.mib(OURS), results.mib(BITSANDBYTES)
    title = "125M, 1 x 1024, against bitsandbytes, peak MiB"
    yield f"{title} | {ours:,.0f} | {theirs:,.0f} | {at_most(ours / theirs, 0.45)}"


def int8(results: Results) -> Iterator[str]:
    yield speed(results, "125M, 1 x 1024, INT8 against FP16", INT8, OURS, 1.25)
    yield speed(results, "125M, 1 x 1024, INT8 against fused AdamW", INT8, FUSED, 1.4)
    ours, fp16 = results.tokens_per_s(SWITCHBACK), results.tokens_per_s(OURS)
    title = "125M, 1 x 1024, INT8 but for weight gradients against FP16, tokens/s"
    yield f"{title} | {ours:,.0f} | {fp16:,.0f} | {ours / fp16:.2f} | none | "


def lean(results: Results) -> Iterator[str]:
    yield speed(results, "125M, 1 x 1024, lean against FP16", LEAN, OURS, 1.0)
    ours, fp16 = results.mib(LEAN), results.mib(OURS)
    title = "125M, 1 x 1024, lean against FP16, peak MiB"
    yield f"{title} | {ours:,.0f} | {fp16:,.0f} | {ours / fp16:.2f} | none | "


def bf16(results: Results) -> Iterator[str]:
    for name, other in [("BF16 autocast", AUTOCAST), ("BF16 throughout", ALL_BF16)]:
        yield speed(results, f"125M, 1 x 1024, against {name}", OURS, other, 1.1)
        yield speed(results, f"125M, 1 x 1024, INT8 against {name}", INT8, other, 1.4)
        ours, theirs = results.mib(OURS), results.mib(other)
        title = f"125M, 1 x 1024, against {name}, peak MiB"
        yield f"{title} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | none | "


def small(results: Results) -> Iterator[str]:
    yield speed(results, "14m, 4 x 256, against fused AdamW", OURS_SMALL, FUSED_SMALL, 1.3)


def threads(results: Results) -> Iterator[str]:
    yield speed(results, "125M, 1 x 1024, two threads against one", TWO_THREADS, ONE_THREAD, 1.8)


def flops(results: Results) -> Iterator[str]:
    found = [re.match(r"Peak: (\d+) GFLOP/s", line) for line in results.lines[PEAK]]
    if not all(found):
        raise SystemExit("the matmul benchmark did not end with the machine's peak")
    peak = max(float(match[1]) for match in found if match)
    ours = results.highest(OURS, "model_flops") / results.seconds(OURS) / 1e9
    title = "125M, 1 x 1024, model GFLOP/s against the machine's peak"
    yield f"{title} | {ours:.0f} | {peak:.0f} | {ours / peak:.2f} | none | "


def stock(results: Results) -> Iterator[str]:
    ours, limit = results.mib(STOCK), 2.5 * 1024
    title = "The step of bnb_125M.yml against 2.5 GiB, peak MiB"
    yield f"{title} | {ours:,.0f} | {limit:,.0f} | {at_most(ours / limit, 1.0)}"


def lengths(results: Results) -> Iterator[str]:
    peaks = [results.mib(job) for job in BY_LENGTH]
    for length, peak in zip(LENGTHS, peaks, strict=True):
        yield f"125M cut to 2 layers, 1 x {length}, peak MiB | {peak:,.0f} | | | | "

    def slope(start: int, end: int) -> float:
        return 1024 * (peaks[end] - peaks[start]) / (LENGTHS[end] - LENGTHS[start])

    # Linear growth gives 1 and quadratic 2.67. The margin is for the allocator's granularity.
    late, early = slope(-2, -1), slope(0, -2)
    verdict = at_most(late / early, 1.25) if early > 0 else "no early growth | | no"
    title = f"KiB a further token, above length {LENGTHS[-2]} against below it"
    yield f"{title} | {late:.0f} | {early:.0f} | {verdict}"


@dataclass(frozen=True)
class Group:
    rows: Callable[[Results], Iterator[str]]
    jobs: list[Job]
    # Memory does not drift with the machine's load, so one round will do.
    timed: bool = True


GROUPS = {
    "125m": Group(large, [OURS, BITSANDBYTES, FUSED]),
    "int8": Group(int8, [INT8, SWITCHBACK, OURS, FUSED]),
    "lean": Group(lean, [LEAN, OURS]),
    "bf16": Group(bf16, [OURS, INT8, AUTOCAST, ALL_BF16]),
    "14m": Group(small, [OURS_SMALL, FUSED_SMALL]),
    "threads": Group(threads, [TWO_THREADS, ONE_THREAD]),
    "flops": Group(flops, [OURS, PEAK]),
    "stock": Group(stock, [STOCK], timed=False),
    "lengths": Group(lengths, BY_LENGTH, timed=False),
}
# Without BF16 instructions, PyTorch is far slower in that type than in FP32.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
USUAL = [name for name in GROUPS if name != "bf16" or HAS_BF16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each timing gets")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=USUAL, help="rows to measure")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "threads" in args.only and CORES < 2:
        parser.error("`threads` needs two cores; leave it out with --only")
    groups = [group for name, group in GROUPS.items() if name in args.only]

    results = Results()
    for turn in range(args.rounds):
        due = [group for group in groups if group.timed or turn == args.rounds - 1]
        for job in dict.fromkeys(job for group in due for job in group.jobs):
            results.measure(job)

    print("| Measure | neox8 | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for group in groups:
        for row in group.rows(results):
            print(f"| {row} |")


if __name__ == "__main__":
    main()
