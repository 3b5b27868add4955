"""Times neox8's optimizer step beside PyTorch's on the 125M model, and prints a Markdown table."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

# The step's time does not depend on the batch, and a short one allows for more samples.
SIZE = ["--tokens", "32", "--steps", "7", "--optimizer-only"]
OURS = ["cargo", "bench", "--quiet", "--bench", "step", "--", *SIZE]
PEER = [sys.executable, str(Path(__file__).with_name("peer.py")), *SIZE]
BASELINE = "PyTorch, FP32, fused AdamW"
STEPS = {
    BASELINE: [*PEER, "fused"],
    "The same after `clip_grad_norm_`": [*PEER, "fused", "--clip"],
    "neox8, FP16, corrected, 8-bit": OURS,
    "neox8, BF16, stochastic, 8-bit": [*OURS, "precision=bfloat16", "fp16=null"],
    "neox8, FP32, 8-bit": [*OURS, "precision=fp32", "fp16=null"],
    "neox8, FP16, corrected, 4-bit": [*OURS, "quantization.state=4bit"],
    "neox8, FP16, master, bitsandbytes' 8-bit": [
        *OURS,
        "quantization.weights=master",
        "quantization.state=8bit-bnb",
    ],
}


def measure(command: list[str]) -> list[float]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds: list[float] = json.loads(output.splitlines()[-1])["seconds"]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each one gets")
    samples: dict[str, list[float]] = {name: [] for name in STEPS}
    for _ in range(max(1, parser.parse_args().rounds)):
        for name, command in STEPS.items():
            samples[name] += measure(command)
            print(f"{name}: {min(samples[name]):.3f} s at best", file=sys.stderr)

    print("| Step | Best | Median | Median against fused AdamW |\n|---|---|---|---|")
    for name, seconds in samples.items():
        median = statistics.median(seconds)
        ratio = median / statistics.median(samples[BASELINE])
        print(f"| {name} | {min(seconds):.3f} s | {median:.3f} s | {ratio:.2f} |")


if __name__ == "__main__":
    main()
