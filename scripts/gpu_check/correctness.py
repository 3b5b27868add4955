"""The parts of the check that pass or fail."""

import json
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from harness import BUNDLE, Absent, Check, Failure, last_json

# The kernels that use shared memory, where racecheck has something to find.
SHARING = ["fused_attention", "integer_product", "embedding_sums", "loss_head_matches"]
SHRUNK = (
    "num_layers=1 hidden_size=64 num_attention_heads=1 seq_length=16"
    " train_micro_batch_size_per_gpu=1 optimizer.params.lr=0.02"
)
# As the suite's bound for FP16 logits.
FP16_BOUND = 2e-3


def machine(check: Check) -> None:
    check.write(f"neox8 {(BUNDLE / 'build.txt').read_text().strip()}; {os.cpu_count()} CPU cores.")
    check.write(f"\n```\n{check.ours('neox8', 'devices')}```")
    if check.rehearses:
        check.write("\nA rehearsal at tiny sizes. Its times mean nothing.")
    else:
        query = "--query-gpu=name,memory.total,power.limit,driver_version"
        check.write(f"\n```\n{check.run(['nvidia-smi', query, '--format=csv'])[0]}```")
    script = "from importlib.metadata import version as v; print(v('torch'), v('transformers'))"
    torch, transformers = check.run([sys.executable, "-c", script])[0].split()
    check.write(f"\nPyTorch {torch} and transformers {transformers}.")


def require_card(check: Check) -> None:
    """Whichever parts are to run, they must do so on a card, with the kernels that ship."""
    survey = last_json(check.ours("neox8", "devices", "--json"))
    card = survey["devices"][0]
    if card["device"] != "cuda:0":
        raise Failure(f"there is no NVIDIA card: {survey['unavailable'][0]['why']}")
    if card["model"].startswith("Simulated") and not check.rehearses:
        raise Failure(f"{card['model']} is no card; it is for --rehearse")
    if card["products"] != "cuBLASLt" or card["slow_attention"]:
        raise Failure("the kernels that ship would not run", check.ours("neox8", "devices"))


def cuda_tests(check: Check) -> list[str]:
    """Those that say they need the card. Only a run that passes over a test prints its reason."""
    ignored = re.findall(r"^(.*): test$", check.ours("suite", "--list", "--ignored"), re.MULTILINE)
    reasons = check.ours("suite", "--exact", *ignored)
    return re.findall(r"^test (.*) \.\.\. ignored, needs an NVIDIA GPU", reasons, re.MULTILINE)


def run_tests(check: Check, tests: list[str], under: Sequence[str] = (), sign: str = "") -> None:
    """A process each: a device compiles on one thread, and a fault spoils its whole context."""

    def run(test: str) -> None:
        output = check.ours("suite", "--include-ignored", "--exact", test, under=under)
        if " 1 passed;" not in output or sign not in output:
            raise Failure("it did not run", output)

    if not tests:
        raise Failure("this bundle has no such tests")
    failed, started = 0, time.monotonic()
    with ThreadPoolExecutor(check.jobs) as pool:
        running = {pool.submit(run, test): test for test in tests}
        for future in as_completed(running):
            try:
                future.result()
            except Failure as failure:
                failed += 1
                tail = failure.tail.replace("\n", "\n  ")
                check.write(f"- `{running[future]}`: **{failure}**\n{tail}")
    if failed:
        raise Failure(f"{failed} of {len(tests)} tests did not pass")
    how = f" under `{' '.join([Path(under[0]).name, *under[1:]])}`" if under else ""
    check.write(f"- All {len(tests)} tests passed{how}, in {time.monotonic() - started:.0f} s.")


def suite(check: Check) -> None:
    run_tests(check, cuda_tests(check))


def sanitizer(check: Check) -> None:
    folders = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=folders)
    if program is None:
        raise Absent("there is no compute-sanitizer")
    # NCCL tries calls that may fail, and CubeCL asks for as much memory as it can get.
    under = [program, "--error-exitcode=1", "--report-api-errors=no"]
    tests = cuda_tests(check)
    run_tests(check, tests, [*under, "--tool=memcheck"], "ERROR SUMMARY: 0 errors")
    sharing = [test for test in tests if any(word in test for word in SHARING)]
    run_tests(check, sharing, [*under, "--tool=racecheck"], "RACECHECK SUMMARY: 0 hazards")


def train(check: Check, out: Path, settings: str) -> list[dict[str, Any]]:
    """The steps of `bnb_125M.yml` in `out`, once it has run or resumed there."""
    flags = ["--data", check.corpus(), "--tokenizer", "tokenizer.json", "--device", "cuda"]
    sets = [f"--set={setting}" for setting in settings.split()]
    check.ours("neox8", "train", "bnb_125M.yml", *flags, "--out", str(out), *sets)
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "loss" in row]


def training(check: Check) -> None:
    count = 10 if check.rehearses else 120
    settings = f"train_iters={count} warmup=0.1 eval_iters=1 split=90,10,0"
    settings += f" {SHRUNK}" if check.rehearses else ""
    with tempfile.TemporaryDirectory() as scratch:
        whole, halves = Path(scratch, "whole"), Path(scratch, "halves")
        steps = train(check, whole, settings)
        losses = [math.nan if row["loss"] is None else row["loss"] for row in steps]
        first, last = losses[0], statistics.fmean(losses[-count // 10 :])
        rate = statistics.median(row["tokens_per_s"] for row in steps)
        check.write(
            f"- `bnb_125M.yml` took {len(steps)} steps, and skipped "
            f"{sum(row['skipped'] for row in steps)}, at {rate:,.0f} tokens/s. "
            f"The loss went from {first:.3f} to {last:.3f} in the last tenth."
        )
        share = 0.95 if check.rehearses else 0.5
        if not last < share * first:
            raise Failure(f"the loss did not fall to {share} of the first")

        if len(train(check, halves, f"{settings} exit_interval={count // 2}")) != count // 2:
            raise Failure("the second run did not stop half way")
        if [row["loss"] for row in train(check, halves, settings)] != losses:
            raise Failure("a run that was stopped and resumed has other losses")
        check.write("- Stopped half way and resumed, it has the same losses, bit for bit.")

        replayed = train(check, Path(scratch, "graph"), f"{settings} cuda_graph=true")
        if [row["loss"] for row in replayed] != losses:
            raise Failure("with `cuda_graph` it has other losses")
        rate = statistics.median(row["tokens_per_s"] for row in replayed)
        check.write(f"- So it has with `cuda_graph`, at {rate:,.0f} tokens/s.")

        def loss_on(device: str) -> float:
            flags = ["--data", check.corpus(), "--max-samples", "2", "--device", device, "--json"]
            return float(last_json(check.ours("neox8", "eval", str(whole), *flags))["loss"])

        on_card, on_cpu = loss_on("cuda"), loss_on("cpu")
        check.write(f"- Its `eval` gives {on_card:.5f}, and {on_cpu:.5f} in FP32 on the CPU.")
        if not abs(on_card - on_cpu) <= FP16_BOUND * on_cpu:
            raise Failure(f"those differ by more than {FP16_BOUND} of the loss")

        flags = ["--prompt", "The", "--max-tokens", "8", "--device", "cuda"]
        text = check.ours("neox8", "generate", str(whole), *flags)
        check.write(f"- It generates {len(text)} characters.")
        if not text.removeprefix("The").removesuffix("\n"):
            raise Failure("it generated nothing")
