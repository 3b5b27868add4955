"""Trains LoRA on the CPU with the frozen model in a file, in half the memory that this model takes,
and times that against the usual run. It is for Linux, and fails if a target is missed.

The kernel holds the process to the cap. The file's pages are dropped from the system's cache all
the while, so that every pass reads the disk.
"""

import argparse
import contextlib
import json
import os
import random
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from command import ROOT, Neox8

LEAST_SPEED = 0.7
BASE = (
    "num_layers=36 hidden_size=1536 num_attention_heads=12 seq_length=16 train_iters=1 eval_iters=0"
    " train_micro_batch_size_per_gpu=1 no_save_optim=true fp16.initial_scale_power=4"
)
TUNE = (
    "seq_length=512 train_batch_size=1 train_micro_batch_size_per_gpu=1 eval_iters=0"
    " checkpoint_activations=true checkpoint_seconds=0"
)


def flags(settings: str) -> list[str]:
    return [f"--set={it}" for it in settings.split()]


def evict(process: int, folder: Path) -> None:
    # The process may close a file, or end, at any moment.
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{process}/fd").iterdir():
            if link.readlink().parent == folder:
                with link.open("rb") as file:
                    os.fdatasync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tune(neox8: Neox8, folder: Path, steps: int, cap: int | None) -> tuple[list[float], int, int]:
    """Each step's tokens a second, the peak of resident memory, and the frozen model's size."""
    run, nvme = Path(tempfile.mkdtemp(dir=folder)), folder / "nvme"
    command = [neox8.binary, "train", "--recipe=lora", f"--from={folder / 'base'}", "--device=cpu"]
    command += [
        f"--data={folder / 'text.txt'}",
        f"--out={run}",
        *flags(f"{TUNE} train_iters={steps + 1}"),
    ]
    limit = resource.RLIM_INFINITY if cap is None else cap
    if cap is not None:
        key = "zero_optimization.offload_param"
        command += flags(f"{key}.device=nvme {key}.nvme_path={nvme}")
    with (folder / "log").open("w+") as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        )
        while process.poll() is None:
            evict(process.pid, nvme)
            time.sleep(0.1)
    if process.returncode != 0:
        raise SystemExit(f"`{' '.join(command)}` failed:\n{(folder / 'log').read_text()}")
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    peak = sum(json.loads((run / "run.json").read_text())["measured"].values())
    (frozen,) = run.glob("*/frozen.safetensors")
    size = frozen.stat().st_size
    frozen.unlink()
    # The first step faults its memory in.
    return [row["tokens_per_s"] for row in rows[1:]], peak, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--folder", help="on the disk to offload to [default: the temporary one]")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each run gets")
    parser.add_argument("--steps", type=int, default=3, help="timed in each turn")
    args = parser.parse_args()
    usual: list[float] = []
    capped: list[float] = []
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name).resolve()
        os.environ["NEOX8_CACHE"] = name
        (folder / "text.txt").write_text(random.Random(0).randbytes(100_000).hex())
        data = [f"--data={folder / 'text.txt'}", "--tokenizer=bytes", f"--out={folder / 'base'}"]
        args.neox8("train", ROOT / "configs/bnb_125M.yml", "--device=cpu", *data, *flags(BASE))
        for _ in range(args.rounds):
            rates, usual_peak, size = tune(args.neox8, folder, args.steps, None)
            usual += rates
            rates, peak, _ = tune(args.neox8, folder, args.steps, size // 2)
            capped += rates

    speed = statistics.median(capped) / statistics.median(usual)
    print(f"The frozen model takes {size / 2**20:,.0f} MiB, and the cap is half of that.\n")
    print("| Frozen model | Tokens/s | Speed | Peak, MiB |\n|---|---|---|---|")
    print(f"| In memory | {statistics.median(usual):.1f} | 1.00 | {usual_peak / 2**20:,.0f} |")
    print(f"| In a file | {statistics.median(capped):.1f} | {speed:.2f} | {peak / 2**20:,.0f} |")
    if not (speed >= LEAST_SPEED and peak <= size // 2):
        raise SystemExit(f"it is over the cap, or under {LEAST_SPEED} of the usual speed")


if __name__ == "__main__":
    main()
