"""Times trainers in turns, each in a process of its own, and prints their table in Markdown."""

import json
import os
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

# A peer that is this near the fastest in its trial may be the fastest, so it runs in every round.
CONTENDER = 0.9


def output_of(command: list[str], threads: int | None = None) -> str:
    limit = {"RAYON_NUM_THREADS": str(threads)} if threads else {}
    done = subprocess.run(command, env=os.environ | limit, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise SystemExit(f"`{shlex.join(command)}` failed with status {done.returncode}")
    return done.stdout


@dataclass
class Trainer:
    """A command whose last line is JSON: the `seconds` of its steps, its `peak_bytes`, its
    `parameters`, and the `tokens` or `examples` of one step."""

    name: str
    command: list[str]
    threads: int | None = None
    # The CPU's most operations a second in the arithmetic of its products.
    peak_rate: float | None = None
    reports: list[dict[str, Any]] = field(default_factory=list)

    def take_turn(self) -> None:
        line = output_of(self.command, self.threads).splitlines()[-1]
        print(f"{self.name}: {line}", file=sys.stderr, flush=True)
        self.reports.append(json.loads(line))

    def rates(self, unit: str) -> list[float]:
        """For each round, by its median step. A step is its own unit."""
        return [({"steps": 1} | it)[unit] / statistics.median(it["seconds"]) for it in self.reports]

    def rate(self, unit: str) -> float:
        return statistics.median(self.rates(unit))

    def mib(self) -> float:
        return float(max(report["peak_bytes"] for report in self.reports)) / 2**20


def spread(values: list[float], digits: int) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low}-{high})"


def contenders(peers: list[Trainer], unit: str) -> list[Trainer]:
    """Gives each a trial, which does not count for those that go on."""
    if len(peers) == 1:
        return peers
    for peer in peers:
        peer.take_turn()
    fastest = max(peer.rate(unit) for peer in peers)
    chosen = [peer for peer in peers if peer.rate(unit) >= CONTENDER * fastest]
    for peer in chosen:
        peer.reports.clear()
    return chosen


def race(title: str, unit: str, ours: list[Trainer], peers: list[Trainer], rounds: int) -> None:
    """Each ratio is to the fastest peer's figure in the same round."""
    rivals = contenders(peers, unit)
    for _ in range(rounds):
        for trainer in ours + rivals:
            trainer.take_turn()
    if len({trainer.reports[0]["parameters"] for trainer in ours + peers}) != 1:
        raise SystemExit(f"{title}: the trainers built models of different sizes")
    best = max(rivals, key=lambda peer: peer.rate(unit))
    digits = 0 if best.rate(unit) >= 100 else 1

    print(f"\n| {title} | {unit.capitalize()}/s | Against the best | Of the peak | MiB |")
    print("|---" * 5 + "|")
    for trainer in ours + peers:
        rates, share = trainer.rates(unit), ""
        if trainer in ours + rivals:
            ratios = [mine / theirs for mine, theirs in zip(rates, best.rates(unit), strict=True)]
        else:
            ratios = [trainer.rate(unit) / best.rate(unit)]
        if trainer.peak_rate:
            operations = trainer.reports[0]["model_flops"] * trainer.rate("steps")
            share = f"{operations / trainer.peak_rate:.0%}"
        ratio = "1" if trainer is best else spread(ratios, 2)
        cells = [trainer.name, spread(rates, digits), ratio, share, f"{trainer.mib():,.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
