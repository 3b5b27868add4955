"""Tests and times neox8 on an NVIDIA card, and writes the results as Markdown while it goes.

It runs from the archive that scripts/gpu-bundle makes, and exits with 1 if a part fails or runs
out of time.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import correctness
import speed
from harness import BUNDLE, Absent, Check, Failure

# Each with its share of the time.
PARTS: dict[str, tuple[Callable[[Check], None], int]] = {
    "machine": (correctness.machine, 2),
    "suite": (correctness.suite, 12),
    "training": (correctness.training, 9),
    "step": (speed.step, 22),
    "optimizer": (speed.optimizer, 4),
    "int8": (speed.int8, 3),
    "sanitizer": (correctness.sanitizer, 30),
    "1b": (speed.billion, 20),
}
# All of them would take more than ten minutes.
USUAL = list(PARTS)[:-2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=USUAL, help="parts to run")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any CUDA device")
    parser.add_argument("--out", type=Path, default="gpu-results.md", help="the results file")
    parser.add_argument("--seconds", type=int, default=540, help="the time for all the parts")
    jobs = min(os.cpu_count() or 1, 16)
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


def main() -> None:
    args = parse_arguments()
    parts = {name: part for name, part in PARTS.items() if name in args.only}
    seconds_per_share = args.seconds / sum(share for _, share in parts.values())
    started = time.monotonic()
    check = Check(args.out, args.jobs, args.rehearse, deadline=started + args.seconds)
    check.write("# A rehearsal of the GPU check" if args.rehearse else "# neox8 on a GPU")
    try:
        correctness.require_card(check)
    except Failure as failure:
        check.write(f"\n**Nothing ran: {failure}.**\n{failure.tail}")
        sys.exit(1)

    check.deadline = started
    outcomes = dict.fromkeys(PARTS, "Not run")
    for name, (part, share) in parts.items():
        # What a part leaves of its time goes to the next.
        check.deadline += share * seconds_per_share
        check.write(f"\n## {name.capitalize()}\n")
        started = time.monotonic()
        try:
            part(check)
            outcomes[name] = "Passed"
            check.write(f"\nDone in {time.monotonic() - started:.0f} s.")
        except Absent as reason:
            check.write(f"Not run: {reason}.")
        except Failure as failure:
            outcomes[name] = "Failed"
            elapsed = time.monotonic() - started
            check.write(f"\n**Failed after {elapsed:.0f} s: {failure}.**\n{failure.tail}")
    check.write("\n## Outcome\n")
    for outcome in ["Passed", "Failed", "Not run"]:
        if names := [name for name in PARTS if outcomes[name] == outcome]:
            check.write(f"- {outcome}: {', '.join(names)}.")
    sys.exit(0 if set(outcomes.values()) - {"Not run"} == {"Passed"} else 1)


if __name__ == "__main__":
    main()
