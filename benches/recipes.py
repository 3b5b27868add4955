"""Sweeps a recipe's learning rate over the tuning tasks, and prints a Markdown table.

Each cell has the exact answers in 100 new examples of each task. Nothing but the rate differs from
the recipe.
"""

import argparse
import json
import tempfile
from pathlib import Path

import tasks
from command import Neox8

MODELS = ["EleutherAI/pythia-14m", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def exact_match(options: argparse.Namespace, model: str, task: tasks.Task, rate: float) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        (train, held_out), run = tasks.write(task, Path(scratch)), Path(scratch) / "run"
        job = ["--recipe", options.recipe, "--from", model, "--data", train, "--out", run]
        options.neox8("train", *job, "--fields", tasks.FIELDS, f"--set=optimizer.params.lr={rate}")
        score = options.neox8("eval", run, "--data", held_out, "--exact-match", "--json")
    return round(100 * float(json.loads(score)["exact_match"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("recipe")
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    print(f"| Model | {' | '.join(f'{rate:.0e}' for rate in options.rates)} |")
    print("|---" * (1 + len(options.rates)) + "|")
    for model in options.models:
        print(f"| {model.split('/')[-1]} |", end="")
        for rate in options.rates:
            scores = [exact_match(options, model, task, rate) for task in tasks.TUNING]
            print(f" {', '.join(map(str, scores))} |", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
