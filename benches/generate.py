"""Times `neox8 generate` beside transformers' `generate` on the CPU, and prints Markdown tables.

Both decode greedily with a KV cache, on all cores: first one prompt in FP32, and then many prompts
in one batch, in FP32 and in BF16. They take turns, and in FP32 they must give the same texts. Each
time runs from the prompts' text to the completions', with the model loaded and warm.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from command import Neox8
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The capital of France is"
OPENINGS = ["", "Long ago, ", "As everybody knows, ", "In a letter to her brother, she said that "]
SUBJECTS = ["the city", "a small dog", "the first computer", "the river near the old mill"]
VERBS = ["was", "had never been", "is known for", "could not have been built without"]
PROMPTS = [f"{a}{b} {c}" for a, b, c in itertools.product(OPENINGS, SUBJECTS, VERBS)]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Timing:
    texts: list[str]
    tokens: int
    seconds: float


def rows_of_neox8(neox8: Neox8, name: str, tokens: int, precision: str, *more: object) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "samples.jsonl")
        settings = ["--device", "cpu", "--precision", precision, "--max-tokens", tokens]
        neox8("generate", name, *settings, "--output", output, *more)
        return [json.loads(line) for line in output.read_bytes().splitlines()]


def time_neox8(
    neox8: Neox8, name: str, prompt: str, tokens: int, precision: str = "fp32"
) -> tuple[str, int, float]:
    # The first text warms the process up, as earlier calls have warmed transformers.
    texts = ["--prompt", prompt, "--num-samples", 2, "--batch-size", 1]
    row = rows_of_neox8(neox8, name, tokens, precision, *texts)[-1]
    return row["text"], row["length"], row["duration_seconds"]


def time_batch(neox8: Neox8, name: str, tokens: int, precision: str) -> Timing:
    """With the default batch size, in a process that has not been warmed up."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prompts.txt")
        file.write_text("\n".join(PROMPTS))
        began = time.perf_counter()
        rows_of_neox8(neox8, name, 1, precision, "--prompt", "a")
        loaded = time.perf_counter()
        rows = rows_of_neox8(neox8, name, tokens, precision, "--prompts", file)
        whole = time.perf_counter() - loaded - (loaded - began)
    # The longest text spans the run only if all texts were in the batch from its start.
    seconds = max(whole, *(row["duration_seconds"] for row in rows))
    return Timing([row["text"] for row in rows], sum(row["length"] for row in rows), seconds)


class Peer:
    def __init__(self, name: str, precision: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision])
        self.time(PROMPTS, 2)

    def time(self, prompts: list[str], tokens: int) -> Timing:
        eod = self.tokenizer.eos_token_id
        start = time.perf_counter()
        inputs = self.tokenizer(prompts, return_tensors="pt", padding=True)
        with torch.inference_mode():
            output = self.model.generate(
                **inputs, max_new_tokens=tokens, do_sample=False, use_cache=True, pad_token_id=eod
            )
        rows = output[:, inputs.input_ids.shape[1] :].tolist()
        new = [[token for token in row if token != eod] for row in rows]
        texts = self.tokenizer.batch_decode(new, clean_up_tokenization_spaces=False)
        return Timing(texts, sum(map(len, new)), time.perf_counter() - start)


def check(name: str, ours: Timing, theirs: Timing) -> None:
    pairs = zip(ours.texts, theirs.texts, strict=True)
    if differing := [pair for pair in pairs if pair[0] != pair[1]]:
        raise SystemExit(f"{name}: these texts of neox8 and transformers differ: {differing}")
    if ours.tokens != theirs.tokens or ours.tokens == 0:
        raise SystemExit(f"{name}: {ours.tokens} tokens from neox8, and {theirs.tokens} expected")


def speeds(rounds: list[tuple[Timing, Timing]]) -> list[float]:
    """The median tokens a second of neox8, and of transformers."""
    sides = zip(*rounds, strict=True)
    return [statistics.median(it.tokens / it.seconds for it in side) for side in sides]


def one_prompt(name: str, options: argparse.Namespace) -> str:
    peer, rounds = Peer(name, "fp32"), []
    for _ in range(options.rounds):
        text, tokens, seconds = time_neox8(options.neox8, name, options.prompt, options.tokens)
        rounds.append(
            (Timing([text], tokens, seconds), peer.time([options.prompt], options.tokens))
        )
        check(name, *rounds[-1])
    ours, theirs = speeds(rounds)
    return f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}"


def many_prompts(name: str, options: argparse.Namespace) -> str:
    figures = []
    for precision in DTYPES:
        peer, rounds = Peer(name, precision), []
        for _ in range(options.rounds):
            timing = time_batch(options.neox8, name, options.batch_tokens, precision)
            rounds.append((timing, peer.time(PROMPTS, options.batch_tokens)))
            if precision == "fp32":
                check(name, *rounds[-1])
        figures.append(speeds(rounds))
    ours, theirs = zip(*figures, strict=True)
    cells = [f"{speed:.0f}" for speed in ours + theirs]
    return " | ".join(cells + [f"{speed / max(theirs):.2f}" for speed in ours])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    models = [f"EleutherAI/pythia-{size}" for size in ["14m", "70m", "160m"]]
    models.append("HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("models", nargs="*", default=models, help="hub names or folders")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens for the one prompt")
    parser.add_argument("--batch-tokens", type=int, default=64, help="those for each of the many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["one", "many"], help="leave the other table out")
    options = parser.parse_args()

    many = [f"{side}, {it.upper()}" for side in ["neox8", "transformers"] for it in DTYPES]
    many += [f"{it.upper()} over transformers' best" for it in DTYPES]
    tables = {
        "one": (one_prompt, ["One prompt, tokens/s", "neox8", "transformers", "Ratio"]),
        "many": (many_prompts, [f"{len(PROMPTS)} prompts, tokens/s", *many]),
    }
    for measure, heads in [tables[options.only]] if options.only else tables.values():
        print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        for name in options.models:
            print(f"| {name} | {measure(name, options)} |", flush=True)


if __name__ == "__main__":
    main()
