"""Times `neox8 generate` beside transformers' `generate` on the CPU, and prints a Markdown table.

Both decode greedily in FP32 with a KV cache, on all cores, and must give the same text. They take
turns. Each time runs from the prompt's text to the completion's, with the model loaded and warm.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from command import Neox8
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The capital of France is"


def time_neox8(
    neox8: Neox8, name: str, prompt: str, tokens: int, precision: str = "fp32"
) -> tuple[str, int, float]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "samples.jsonl")
        settings = ["--device", "cpu", "--precision", precision, "--max-tokens", tokens]
        # The first text warms the process up, as earlier calls have warmed transformers.
        texts = ["--prompt", prompt, "--num-samples", 2, "--output", output]
        neox8("generate", name, *settings, *texts)
        row = json.loads(output.read_bytes().splitlines()[-1])
    return row["text"], row["length"], row["duration_seconds"]


class Peer:
    def __init__(self, name: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def time(self, prompt: str, tokens: int) -> tuple[str, int, float]:
        eod = self.tokenizer.eos_token_id
        start = time.perf_counter()
        inputs = self.tokenizer(prompt, return_tensors="pt")
        with torch.inference_mode():
            output = self.model.generate(
                **inputs, max_new_tokens=tokens, do_sample=False, use_cache=True, pad_token_id=eod
            )
        new = [token for token in output[0, inputs.input_ids.shape[1] :].tolist() if token != eod]
        text = self.tokenizer.decode(new, clean_up_tokenization_spaces=False)
        return text, len(new), time.perf_counter() - start


def compare(name: str, options: argparse.Namespace) -> tuple[float, float]:
    """The median tokens a second of neox8, and of transformers."""
    peer = Peer(name)
    peer.time(options.prompt, 8)
    ours, theirs = [], []
    for _ in range(options.rounds):
        text, tokens, seconds = time_neox8(options.neox8, name, options.prompt, options.tokens)
        peer_text, peer_tokens, peer_seconds = peer.time(options.prompt, options.tokens)
        if (text, tokens) != (peer_text, peer_tokens) or tokens == 0:
            raise SystemExit(f"{name}: neox8 gave {text!r}, and transformers {peer_text!r}")
        ours.append(tokens / seconds)
        theirs.append(tokens / peer_seconds)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    pythias = [f"EleutherAI/pythia-{size}" for size in ["14m", "70m", "160m"]]
    parser.add_argument("models", nargs="*", default=pythias, help="hub names or folders")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens in each text")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print("| Model | neox8, tokens/s | transformers, tokens/s | Ratio |\n|---|---|---|---|")
    for name in options.models:
        ours, theirs = compare(name, options)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
