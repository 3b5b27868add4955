"""Times two one-thread ranks against one on the 125M shape, and compares what each of two and of
four holds. Prints a Markdown table, and fails if a target is missed. It needs `mpirun`, and a build
with MPI.
"""

import argparse
import json
import math
import os
import random
import shlex
import shutil
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, Neox8

# A save slows the step after it, so the only one is at the end.
SHAPE = (
    "seq_length=1024 train_micro_batch_size_per_gpu=1 checkpoint_activations=false eval_iters=0"
    " make_vocab_size_divisible_by=50304 fp16.initial_scale_power=10 checkpoint_seconds=0"
)
EIGHT = "seq_length=256 gradient_accumulation_steps=8"
# A vocabulary that outweighs a quarter of the model cannot be spread over four stages.
DEEP = "seq_length=64 num_layers=24 make_vocab_size_divisible_by=8192 global_num_gpus=4"
ONE, ONE_OF_EIGHT, ONE_DEEP = "One rank", "One rank, 8 micro batches", "One rank, 24 layers"


@dataclass(frozen=True)
class Layout:
    ranks: int
    settings: str = ""
    against: str = ONE
    # Its targets, as ratios to that layout.
    least_speed: float = 0.0
    most_state: float = math.inf
    most_held: float = math.inf


LAYOUTS = {
    ONE: Layout(1),
    "Two replicas": Layout(2, least_speed=1.7),
    "Two replicas, stage 1": Layout(2, "zero_optimization.stage=1", ONE, 1.7, 0.51),
    "Two replicas, stage 2": Layout(2, "zero_optimization.stage=2", ONE, 1.7, 0.51),
    "Two replicas, stage 3": Layout(2, "zero_optimization.stage=3", ONE, 1.6, 0.51),
    "Two parts": Layout(2, "model_parallel_size=2 make_vocab_size_divisible_by=25152"),
    ONE_OF_EIGHT: Layout(1, EIGHT, ONE_OF_EIGHT),
    "Two stages": Layout(2, f"{EIGHT} pipe_parallel_size=2", ONE_OF_EIGHT, 1.6),
    ONE_DEEP: Layout(1, DEEP, ONE_DEEP),
    "Four replicas, stage 3": Layout(
        4, f"{DEEP} zero_optimization.stage=3", ONE_DEEP, most_held=0.3
    ),
    "Four stages": Layout(
        4, f"{DEEP} pipe_parallel_size=4 global_num_gpus=16", ONE_DEEP, most_held=0.35
    ),
}


@dataclass(frozen=True)
class Result:
    rate: float
    # Of the fullest rank: its state, that with its weights and gradients, its peak, and the plan's.
    state: int
    held: int
    peak: int
    planned: int


def train(neox8: Neox8, folder: Path, layout: Layout, steps: int) -> Result:
    run = Path(tempfile.mkdtemp(dir=folder))
    binding = "core" if layout.ranks <= (os.cpu_count() or 1) else "none"
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", binding]
    command += ["-n", str(layout.ranks), neox8.binary]
    command += ["train", str(ROOT / "configs/bnb_125M.yml"), "--device=cpu", "--tokenizer=bytes"]
    command += [f"--data={folder / 'text.txt'}", f"--out={run}"]
    command += [
        f"--set={it}" for it in f"{SHAPE} train_iters={steps + 1} {layout.settings}".split()
    ]
    env = os.environ | {"RAYON_NUM_THREADS": "1", "NEOX8_CACHE": str(folder)}
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8")
    if done.returncode != 0:
        raise SystemExit(f"`{shlex.join(command)}` failed:\n{done.stderr}")
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    if any(row["skipped"] for row in rows):
        raise SystemExit("a step was skipped, and so took less time")
    file = json.loads((run / "run.json").read_text())
    shutil.rmtree(run)
    measured = file["measured"]
    state = measured["master"] + measured["optimizer"]
    held = state + measured["weights"] + measured["gradients"]
    # The first step faults its memory in.
    rate = statistics.median(row["tokens_per_s"] for row in rows[1:])
    return Result(rate, state, held, sum(measured.values()), sum(file["planned"].values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each layout gets")
    parser.add_argument("--steps", type=int, default=2, help="timed in each turn")
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=LAYOUTS, metavar="LAYOUT")
    args = parser.parse_args()
    wanted = {it for name in args.only for it in [name, LAYOUTS[name].against]}
    results: dict[str, list[Result]] = {name: [] for name in LAYOUTS if name in wanted}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(random.Random(0).randbytes(100_000).hex())
        for name in [*results] * args.rounds:
            results[name].append(train(args.neox8, Path(folder), LAYOUTS[name], args.steps))

    print("| Layout | Tokens/s | Speed | State | Weights, gradients and state | Peak, MiB | Plan |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    for name, turns in results.items():
        layout, first = LAYOUTS[name], turns[0]
        alone = results[layout.against]
        # The machine's speed drifts, so a ratio is within a round.
        speeds = [it.rate / one.rate for it, one in zip(turns, alone, strict=True)]
        speed, rate = statistics.median(speeds), statistics.median(it.rate for it in turns)
        state, held = first.state / alone[0].state, first.held / alone[0].held
        print(
            f"| {name} | {rate:.0f} | {speed:.2f} ({min(speeds):.2f}-{max(speeds):.2f})"
            f" | {state:.3f} | {held:.3f}"
            f" | {first.peak / 2**20:,.0f} | {first.planned / first.peak - 1:+.1%} |"
        )
        if not speed >= layout.least_speed:
            missed.append(f"{name}: under {layout.least_speed} times one rank's speed")
        if not (state <= layout.most_state and held <= layout.most_held):
            missed.append(f"{name}: it holds too much of what one rank does")
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()
