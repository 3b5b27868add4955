"""The parts of the check that measure. A missed target is a result, and not a failure."""

import statistics
import sys
from typing import Any

from harness import BUNDLE, Check, Failure, last_json

Figures = dict[str, Any]


def sizes(check: Check, shape: str) -> list[str]:
    full = f"--shape {shape} --samples 4 --tokens 2048 --steps 20"
    tiny = "--shape 14m --samples 1 --tokens 4 --steps 1"
    return [*(tiny if check.rehearses else full).split(), "--corpus", check.corpus()]


def summed_up(output: str) -> Figures:
    figures = last_json(output)
    figures["median"] = statistics.median(figures["seconds"])
    figures["rate"] = figures["tokens"] / figures["median"]
    return figures


def ours(check: Check, *extra: str, shape: str = "125m") -> Figures:
    figures = summed_up(check.ours("step", "--device", "cuda", *sizes(check, shape), *extra))
    if figures["products"] != "cuBLASLt" or figures["slow_attention"]:
        raise Failure("the step ran without cuBLASLt or without fused attention")
    return figures


def peer(check: Check, *extra: str, shape: str = "125m") -> Figures:
    device = "cpu" if check.rehearses else "cuda"
    arguments = ["fused", "--device", device, *sizes(check, shape), *extra]
    return summed_up(check.run([sys.executable, BUNDLE / "peer.py", *arguments])[0])


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def compare(check: Check, shape: str, modes: list[str]) -> None:
    check.write(
        f"`{' '.join(sizes(check, shape))}`: the median step, and the peak of reserved memory."
    )
    check.write("The targets are PyTorch's best tokens/s, in half of its least memory.\n")
    check.write("| Trainer | Tokens/s | MiB | Speed ratio | Memory ratio |\n|---|---|---|---|---|")

    def row(name: str, result: Figures, ratios: str = "|") -> None:
        memory = result["peak_bytes"] / 2**20
        check.write(f"| {name} | {result['rate']:,.0f} | {memory:,.0f} | {ratios} |")

    peers = [peer(check, shape=shape)]
    row("PyTorch, eager", peers[0])
    for mode in modes:
        peers.append(peer(check, "--compile", mode, shape=shape))
        row(f"PyTorch, `torch.compile`, {mode}", peers[-1])
    fastest, least = max(it["rate"] for it in peers), min(it["peak_bytes"] for it in peers)
    for name, settings in [
        ("neox8", []),
        ("neox8, `cuda_graph`", ["cuda_graph=true"]),
        ("neox8, recomputing", ["checkpoint_activations=true"]),
    ]:
        result = ours(check, *settings, shape=shape)
        if result["parameters"] != peers[0]["parameters"]:
            raise Failure("the two built models of different sizes")
        speed, memory = result["rate"] / fastest, result["peak_bytes"] / least
        ratios = f"{speed:.2f}, {verdict(speed >= 1)} | {memory:.2f}, {verdict(memory <= 0.5)}"
        row(name, result, ratios)


def step(check: Check) -> None:
    compare(check, "125m", ["default", "reduce-overhead"])


def billion(check: Check) -> None:
    compare(check, "1b", ["default"])


def int8(check: Check) -> None:
    floats, integers = ours(check), ours(check, "quantization.matmul=int8")
    check.write(
        f"With INT8 products the step takes {integers['rate']:,.0f} tokens/s, against "
        f"{floats['rate']:,.0f} in FP16: {integers['rate'] / floats['rate']:.2f} times as fast."
    )


def optimizer(check: Check) -> None:
    own = ours(check, "--optimizer-only")
    rate = own["optimizer_bytes"] / own["median"]
    check.write(
        f"- neox8's step, with the norm and clipping, takes {own['median'] * 1e3:.2f} ms. It must "
        f"move {own['optimizer_bytes'] / 1e9:.2f} GB, which makes {rate / 1e9:,.1f} GB/s."
    )
    other = peer(check, "--optimizer-only", "--copy")
    copy = other["copy_bytes_per_s"]
    check.write(f"- PyTorch's fused AdamW, without clipping, takes {other['median'] * 1e3:.2f} ms.")
    check.write(
        f"- A copy of 1 GiB reads and writes {copy / 1e9:,.1f} GB/s. neox8's step reaches "
        f"{rate / copy:.0%} of that, against a target of 80%: {verdict(rate / copy >= 0.8)}."
    )
