"""Times two one-thread ranks against one on the 125M shape, and compares what each holds. Prints a
Markdown table, and fails if a target is missed. It needs `mpirun`, and a build with MPI.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, Neox8

LEAST_SPEEDUP, MOST_STATE = 1.7, 0.51
# Each replica takes one sample a step.
SHAPE = (
    "seq_length=1024 train_micro_batch_size_per_gpu=1 checkpoint_activations=false eval_iters=0"
    " make_vocab_size_divisible_by=50304 fp16.initial_scale_power=10"
)
LAYOUTS = {
    "One rank": (1, ""),
    "Two replicas": (2, ""),
    "Two replicas, stage 1": (2, "zero_optimization.stage=1"),
    "Two replicas, stage 2": (2, "zero_optimization.stage=2"),
    "Two parts": (2, "model_parallel_size=2 make_vocab_size_divisible_by=25152"),
}


@dataclass(frozen=True)
class Result:
    rates: list[float]
    # Of the first rank.
    state: int
    peak: int
    planned: int


def train(neox8: Neox8, folder: Path, ranks: int, settings: str, steps: int) -> Result:
    run = Path(tempfile.mkdtemp(dir=folder))
    command = ["mpirun", "--allow-run-as-root", "--bind-to", "core", "-n", str(ranks), neox8.binary]
    command += ["train", str(ROOT / "configs/bnb_125M.yml"), "--device=cpu", "--tokenizer=bytes"]
    command += [f"--data={folder / 'text.txt'}", f"--set=log_dir={json.dumps(str(run))}"]
    command += [f"--set={it}" for it in f"{SHAPE} train_iters={steps + 1} {settings}".split()]
    env = os.environ | {"RAYON_NUM_THREADS": "1", "NEOX8_CACHE": str(folder)}
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8")
    if done.returncode != 0:
        raise SystemExit(f"`{shlex.join(command)}` failed:\n{done.stderr}")
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    if any(row["skipped"] for row in rows):
        raise SystemExit("a step was skipped, and so took less time")
    file = json.loads((run / "run.json").read_text())
    state = file["measured"]["master"] + file["measured"]["optimizer"]
    # The first step faults its memory in.
    rates = [row["tokens_per_s"] for row in rows[1:]]
    return Result(rates, state, rows[-1]["peak_bytes"], sum(file["planned"].values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each layout gets")
    parser.add_argument("--steps", type=int, default=2, help="timed in each turn")
    args = parser.parse_args()
    results: dict[str, list[Result]] = {name: [] for name in LAYOUTS}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(random.Random(0).randbytes(100_000).hex())
        for name in [*LAYOUTS] * args.rounds:
            results[name].append(train(args.neox8, Path(folder), *LAYOUTS[name], args.steps))

    def rate(name: str) -> float:
        return statistics.median(rate for result in results[name] for rate in result.rates)

    print("| Layout | Tokens/s | Against one | State, MiB | Against one | Peak, MiB | Plan, MiB |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    for name, (last, *_) in results.items():
        speed, share = rate(name) / rate("One rank"), last.state / results["One rank"][0].state
        state, peak, plan = (f"{it / 2**20:,.0f}" for it in [last.state, last.peak, last.planned])
        print(
            f"| {name} | {rate(name):.0f} | {speed:.2f} | {state} | {share:.3f} | {peak} | {plan} |"
        )
        if "replicas" in name and not speed >= LEAST_SPEEDUP:
            missed.append(f"{name}: under {LEAST_SPEEDUP} times one rank's speed")
        if "stage" in name and not share <= MOST_STATE:
            missed.append(f"{name}: over {MOST_STATE} of one rank's state")
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()
