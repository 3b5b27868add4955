"""Runs neox8 and its peers in turn, each in a process of its own, and prints a Markdown table."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
OURS = "neox8, FP16, 8-bit Adam"
TRAINERS = {
    OURS: ["cargo", "bench", "--quiet", "--bench", "step"],
    "PyTorch, FP32, bitsandbytes AdamW8bit": [*PEER, "bitsandbytes"],
    "PyTorch, FP32, fused AdamW": [*PEER, "fused"],
}


@dataclass(frozen=True)
class Result:
    parameters: int
    tokens_per_s: float
    optimizer_seconds: float
    peak_mib: float


def measure(command: list[str]) -> Result:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    report = json.loads(output.splitlines()[-1])
    return Result(
        parameters=report["parameters"],
        tokens_per_s=report["tokens"] / min(report["step_seconds"]),
        optimizer_seconds=min(report["optimizer_seconds"]),
        peak_mib=report["peak_bytes"] / 2**20,
    )


def best(results: list[Result]) -> Result:
    return Result(
        parameters=results[0].parameters,
        tokens_per_s=max(result.tokens_per_s for result in results),
        optimizer_seconds=min(result.optimizer_seconds for result in results),
        peak_mib=min(result.peak_mib for result in results),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each trainer gets")
    rounds: dict[str, list[Result]] = {name: [] for name in TRAINERS}
    for _ in range(max(1, parser.parse_args().rounds)):
        for name, command in TRAINERS.items():
            rounds[name].append(measure(command))
            print(f"{name}: {rounds[name][-1]}", file=sys.stderr)
    results = {name: best(turns) for name, turns in rounds.items()}
    if len({result.parameters for result in results.values()}) != 1:
        raise SystemExit("the trainers built models of different sizes")

    print("| Trainer | Tokens/s | Optimizer step | Peak resident memory |\n|---|---|---|---|")
    for name, result in results.items():
        figures = f"{result.tokens_per_s:.0f} | {result.optimizer_seconds:.3f} s"
        print(f"| {name} | {figures} | {result.peak_mib:,.0f} MiB |")
    ours = results.pop(OURS)
    for name, peer in results.items():
        print(
            f"\nAgainst {name}: {ours.tokens_per_s / peer.tokens_per_s:.2f} times the tokens/s, "
            f"{ours.peak_mib / peer.peak_mib:.2f} of the memory, and an optimizer step "
            f"{peer.optimizer_seconds / ours.optimizer_seconds:.1f} times as fast."
        )


if __name__ == "__main__":
    main()
