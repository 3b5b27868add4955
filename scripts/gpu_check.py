"""Tests and times neox8 on a GPU, and writes the results as Markdown while it goes.

This is `check.py` in the archive that scripts/gpu-bundle makes. It exits with 1 if a part fails or
runs out of time. A missed target of speed or memory is a result, and not a failure.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
# What the names of each device's tests contain.
SUITE_FILTER = {"cuda": "cuda", "cube-cpu": "cube_cpu", "cpu": "flex"}


@dataclass(frozen=True)
class Sizes:
    training: str
    # The last losses must be under this share of the first.
    loss_share: float
    benchmark: str
    rounds: int


FULL = Sizes("", 0.5, "--shape 125m --samples 4 --tokens 2048 --steps 10", rounds=2)
REHEARSAL = Sizes(
    "num_layers=1 hidden_size=64 seq_length=32 train_iters=30 eval_iters=1"
    " optimizer.params.lr=0.01",
    0.75,
    "--shape 14m --samples 1 --tokens 16 --steps 2",
    rounds=1,
)


class Failure(Exception):
    """Why a part ended early, with the end of what its program printed."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.tail = "".join(f"\n    {line[:300]}" for line in output.strip().splitlines()[-20:])


@dataclass
class Check:
    device: str
    results: Path
    jobs: int
    deadline: float

    @property
    def sizes(self) -> Sizes:
        return FULL if self.device == "cuda" else REHEARSAL

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.results.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def run(self, command: Sequence[str | Path], env: dict[str, str] | None = None) -> str:
        """The standard output of a command that succeeds before the deadline."""
        name, left = Path(command[0]).name, self.deadline - time.monotonic()
        if left <= 0:
            raise Failure(f"timed out before `{name}` could start")
        try:
            done = subprocess.run(command, env=env, cwd=BUNDLE, capture_output=True, timeout=left)
        except subprocess.TimeoutExpired as late:
            output = (late.stdout or b"") + (late.stderr or b"")
            raise Failure(f"`{name}` timed out", output.decode(errors="replace")) from late
        except OSError as error:
            raise Failure(f"`{name}` could not start: {error}") from error
        if done.returncode != 0:
            output = done.stdout + done.stderr
            reason = f"`{name}` exited with {done.returncode}"
            raise Failure(reason, output.decode(errors="replace"))
        return done.stdout.decode(errors="replace")

    def ours(self, program: str, *arguments: str) -> str:
        libraries = [os.environ.get("LD_LIBRARY_PATH"), str(BUNDLE / "lib")]
        env = os.environ | {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "NEOX8_FIXTURES": str(BUNDLE / "fixtures"),
            "XDG_CACHE_HOME": str(BUNDLE / "cache"),
        }
        return self.run([BUNDLE / "bin" / program, *arguments], env)

    def step(self, *extra: str) -> dict[str, Any]:
        arguments = ["--device", self.device, *self.sizes.benchmark.split(), *extra]
        return report(self.ours("step", *arguments))

    def peer(self, *extra: str) -> dict[str, Any]:
        device = "cuda" if self.device == "cuda" else "cpu"
        arguments = ["fused", "--device", device, *self.sizes.benchmark.split(), *extra]
        return report(self.run([sys.executable, BUNDLE / "peer.py", *arguments]))


def report(output: str) -> dict[str, Any]:
    try:
        figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise Failure("a benchmark did not end with a line of JSON", output) from error
    figures["median"] = statistics.median(figures["seconds"])
    return figures


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def suite(check: Check) -> None:
    listing = check.ours("suite", "--list", "--include-ignored", SUITE_FILTER[check.device])
    tests = [
        line.removesuffix(": test") for line in listing.splitlines() if line.endswith(": test")
    ]
    if not tests:
        raise Failure(f"this bundle has no tests for {check.device}")

    # A process each: a device compiles on one thread, and a fault spoils its whole context.
    def run(test: str) -> float:
        started = time.monotonic()
        output = check.ours("suite", "--include-ignored", "--exact", test)
        if " 1 passed;" not in output:
            raise Failure("it did not run", output)
        return time.monotonic() - started

    failed = 0
    with ThreadPoolExecutor(check.jobs) as pool:
        running = {pool.submit(run, test): test for test in tests}
        for future in as_completed(running):
            try:
                check.write(f"- `{running[future]}`: passed in {future.result():.0f} s")
            except Failure as failure:
                failed += 1
                tail = failure.tail.replace("\n", "\n  ")
                check.write(f"- `{running[future]}`: **{failure}**\n{tail}")
    if failed:
        raise Failure(f"{failed} of {len(tests)} tests did not pass")
    check.write(f"\nAll {len(tests)} tests passed.")


def training(check: Check) -> None:
    settings = [f"--set={setting}" for setting in ["profile=true", *check.sizes.training.split()]]
    with tempfile.TemporaryDirectory() as out:
        flags = ["--data", "text.txt", "--device", check.device, "--out", out]
        check.ours("neox8", "train", "demo.yml", *flags, *settings)
        rows = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    steps = [row for row in rows if "loss" in row]
    losses = [math.nan if row["loss"] is None else row["loss"] for row in steps]
    first, last = losses[0], statistics.fmean(losses[-len(losses) // 10 :])
    rate = statistics.median(row["tokens_per_s"] for row in steps)
    skipped = sum(row["skipped"] for row in steps)
    check.write(
        f"{len(steps)} steps in FP16 with 8-bit Adam, {skipped} skipped, at {rate:,.0f} tokens/s. "
        f"The loss went from {first:.3f} to {last:.3f} in the last tenth, and is "
        f"{rows[-1]['valid_loss']:.3f} on held-out text."
    )
    if not last < check.sizes.loss_share * first:
        raise Failure(f"the loss did not fall to {check.sizes.loss_share} of the first")


def step(check: Check) -> None:
    kind = "reserved" if check.device == "cuda" else "resident"
    check.write(f"`{check.sizes.benchmark}`; the median step, and the peak of {kind} memory.")
    check.write("The targets are at least PyTorch's tokens/s, in at most half its memory.\n")
    check.write("| Round | Trainer | Tokens/s | MiB | Speed ratio | Memory ratio |")
    check.write("|---|---|---|---|---|---|")

    def figures(result: dict[str, Any]) -> str:
        return f"{result['tokens'] / result['median']:,.0f} | {result['peak_bytes'] / 2**20:,.0f}"

    for turn in range(1, check.sizes.rounds + 1):
        peer = check.peer()
        check.write(f"| {turn} | PyTorch, fused AdamW | {figures(peer)} | | |")
        for name, recompute in [("neox8", "false"), ("neox8, recomputing", "true")]:
            ours = check.step(f"checkpoint_activations={recompute}")
            if ours["parameters"] != peer["parameters"]:
                raise Failure("the two built models of different sizes")
            speed, memory = peer["median"] / ours["median"], ours["peak_bytes"] / peer["peak_bytes"]
            check.write(
                f"| {turn} | {name} | {figures(ours)} | {speed:.2f}, {verdict(speed >= 1)} "
                f"| {memory:.2f}, {verdict(memory <= 0.5)} |"
            )


def int8(check: Check) -> None:
    fp16, ours = check.step(), check.step("quantization.matmul=int8")
    rates = [f"{result['tokens'] / result['median']:,.0f}" for result in [ours, fp16]]
    check.write(
        f"With INT8 products the step takes {rates[0]} tokens/s, against {rates[1]} in FP16: "
        f"{fp16['median'] / ours['median']:.2f} times as fast."
    )


def optimizer(check: Check) -> None:
    ours = check.step("--optimizer-only")
    rate = ours["optimizer_bytes"] / ours["median"]
    check.write(
        f"- neox8's step, with the norm and clipping, takes {ours['median'] * 1e3:.2f} ms. It must "
        f"move {ours['optimizer_bytes'] / 1e9:.2f} GB, which makes {rate / 1e9:,.1f} GB/s."
    )
    peer = check.peer("--optimizer-only", "--copy")
    copy = peer["copy_bytes_per_s"]
    check.write(f"- PyTorch's fused AdamW, without clipping, takes {peer['median'] * 1e3:.2f} ms.")
    check.write(
        f"- A copy of 1 GiB reads and writes {copy / 1e9:,.1f} GB/s. neox8's step reaches "
        f"{rate / copy:.0%} of that, against a target of 80%: {verdict(rate / copy >= 0.8)}."
    )


def machine(check: Check) -> None:
    check.write(f"neox8 {(BUNDLE / 'build.txt').read_text().strip()}; {os.cpu_count()} CPU cores.")
    if check.device == "cuda":
        query = "--query-gpu=name,compute_cap,memory.total,power.limit,driver_version"
        check.write("\n```\n" + check.run(["nvidia-smi", query, "--format=csv"]) + "```")
    else:
        check.write(f"\nA rehearsal on `{check.device}` at tiny sizes. Nothing here ran on a GPU.")
    script = "from importlib.metadata import version as v; print(v('torch'), v('transformers'))"
    torch, transformers = check.run([sys.executable, "-c", script]).split()
    check.write(f"\nPyTorch {torch} and transformers {transformers}.")


# In order of importance, each with its share of the time.
PARTS: dict[str, tuple[Callable[[Check], None], int]] = {
    "machine": (machine, 1),
    "suite": (suite, 18),
    "training": (training, 7),
    "step": (step, 15),
    "optimizer": (optimizer, 5),
    "int8": (int8, 5),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--device", choices=SUITE_FILTER, default="cuda", help="others rehearse")
    parser.add_argument("--out", type=Path, default="gpu-results.md", help="the results file")
    parser.add_argument("--seconds", type=int, default=510, help="the time for all the parts")
    jobs = min(os.cpu_count() or 1, 8)
    parser.add_argument("--jobs", type=int, default=jobs, help="tests to run at once")
    args = parser.parse_args()
    if min(args.seconds, args.jobs) < 1:
        parser.error("--seconds and --jobs must be at least 1")
    if not (BUNDLE / "bin").is_dir():
        parser.error("run check.py from the unpacked archive that scripts/gpu-bundle makes")
    try:
        args.out.write_text("")
    except OSError as error:
        parser.error(f"--out: {error}")
    return args


def link_nccl() -> None:
    """PyTorch's packages and the system's runtime package bring NCCL only by its versioned name."""
    link = BUNDLE / "lib/libnccl.so"
    folders = [*(Path(it, "nvidia/nccl/lib") for it in sys.path), *Path("/usr/lib").glob("*-gnu")]
    found = [library for folder in folders for library in folder.glob("libnccl.so.2")]
    if found and not link.is_symlink():
        link.symlink_to(found[0].resolve())


def main() -> None:
    args = parse_arguments()
    link_nccl()
    parts = {name: part for name, part in PARTS.items() if name in args.only}
    seconds_per_share = args.seconds / sum(share for _, share in parts.values())
    check = Check(args.device, args.out, args.jobs, deadline=time.monotonic())
    check.write(f"# neox8 on {args.device}")
    failed = []
    for name, (part, share) in parts.items():
        # What a part leaves of its time goes to the next.
        check.deadline += share * seconds_per_share
        check.write(f"\n## {name.capitalize()}\n")
        started = time.monotonic()
        try:
            part(check)
            check.write(f"\nDone in {time.monotonic() - started:.0f} s.")
        except Failure as failure:
            failed.append(name)
            elapsed = time.monotonic() - started
            check.write(f"\n**Failed after {elapsed:.0f} s: {failure}.**\n{failure.tail}")
    outcome = f"Failed: {', '.join(failed)}." if failed else f"Passed: {', '.join(parts)}."
    check.write(f"\n## Outcome\n\n{outcome}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
