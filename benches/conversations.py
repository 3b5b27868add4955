"""Tokenises ever more conversations, and prints the time and peak memory as a Markdown table."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from random import Random

import tasks
from command import Neox8


def write(path: Path, count: int) -> None:
    """Each has two exchanges."""
    random = Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            texts = [*tasks.tickets(random), *tasks.bookings(random)]
            turns = zip(["user", "assistant"] * 2, texts, strict=True)
            messages = [{"role": role, "content": text} for role, text in turns]
            file.write(json.dumps({"messages": messages}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    print("| Conversations | Seconds | Peak, MiB |\n|---|---|---|")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            write(data := Path(scratch) / "messages.jsonl", count)
            files = ["--input", str(data), "--output-prefix", f"{scratch}/tokens"]
            command = [options.neox8.binary, "preprocess", "--tokenizer", options.tokenizer, *files]
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status != 0:
            raise SystemExit(f"{command} failed")
        print(f"| {count:,} | {seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


if __name__ == "__main__":
    main()
