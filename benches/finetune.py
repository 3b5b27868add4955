"""Fine-tunes a published model with neox8, evaluates, generates and exports, and checks each result
against transformers. Prints a Markdown table, and fails if a target is missed.

neox8 runs its `finetune` recipe: 16 bits and 8-bit Adam. PyTorch then takes the same batches at the
same learning rates, in FP32 with AdamW. Both files hold a JSON object with `text` on each line.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from command import Neox8
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

WINDOW = 256
RATES = {"finetune": 3e-5, "lora": 3e-4}


def fixed_recipe(name: str) -> list[str]:
    """The flags of a recipe that leaves nothing to choose, so that a peer can take the same steps.

    Every document is trained on, since the held-out ones are in a file of their own.
    """
    settings = ["split=1,0,0", "eval_iters=0", f"optimizer.params.lr={RATES[name]}"]
    settings += ["train_micro_batch_size_per_gpu=4", "gradient_accumulation_steps=1"]
    settings += [f"checkpoint_activations={str(name == 'lora').lower()}"]
    return [f"--recipe={name}", *(f"--set={setting}" for setting in settings)]


def documents(tokenizer: PreTrainedTokenizerFast, path: Path) -> list[list[int]]:
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    encoded = tokenizer(texts, verbose=False).input_ids
    return [ids + [tokenizer.eos_token_id] for ids in encoded if ids]


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    """By its file alone, since AutoTokenizer drops SmolLM2's rule for digits."""
    return PreTrainedTokenizerFast.from_pretrained(name)


def packed_samples(documents: list[list[int]], count: int, length: int, seed: int) -> torch.Tensor:
    """GPT-NeoX's first `count` training samples. `neox8 samples` would take a process each."""
    epochs = -(-(count * length + 1) // sum(map(len, documents)))
    generator = np.random.RandomState(seed)
    order = np.tile(np.arange(len(documents)), epochs)
    generator.shuffle(order)
    stream = torch.tensor([token for index in order for token in documents[index]])
    samples = stream.unfold(0, length + 1, length)
    return samples[generator.permutation(len(samples))[:count]]


@dataclass(frozen=True)
class Replay:
    """A run of neox8: the batch and the row of metrics of each step, and its config."""

    batches: torch.Tensor
    steps: list[Any]
    config: dict[str, Any]

    @staticmethod
    def of(neox8: Neox8, run: Path, job: list[object], model: str, data: Path) -> "Replay":
        checkpoint = run / (run / "latest").read_text().strip()
        config = json.loads((checkpoint / "neox_config.json").read_text())
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        steps = [row for row in rows if "loss" in row]
        size = config["train_micro_batch_size_per_gpu"] * config.get(
            "gradient_accumulation_steps", 1
        )
        count, seed = size * len(steps), config.get("seed", 1234)
        texts = documents(load_tokenizer(model), data)
        samples = packed_samples(texts, count, config.get("seq_length", WINDOW), seed)
        for index in [0, count // 2, count - 1]:
            if json.loads(neox8("samples", *job, "--index", index)) != samples[index].tolist():
                raise SystemExit(f"sample {index} is not the one that neox8 trained on")
        print(f"neox8 skipped {sum(s['skipped'] for s in steps)} steps", file=sys.stderr)
        return Replay(samples.unflatten(0, (len(steps), size)), steps, config)


class Peer:
    """A model in transformers, in FP32."""

    def __init__(self, name: str, attention: str = "eager") -> None:
        self.tokenizer = load_tokenizer(name)
        # At Pythia's huge attention scores, the default kernel's FP32 gradient is wrong on a CPU:
        # pythia-14m's has a norm of 73.0, where this one and FP64 give 58.2.
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=attention
        )

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        logits = self.model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def held_out_loss(self, path: Path, count: int) -> float:
        stream = torch.tensor([token for ids in documents(self.tokenizer, path) for token in ids])
        windows = stream.unfold(0, WINDOW + 1, WINDOW)[:count]
        self.model.eval()
        with torch.no_grad():
            return sum(float(self.loss(window[None])) for window in windows) / count

    def train(self, replay: Replay, count: int) -> list[float]:
        """Takes the first steps that neox8 logged, less any that it skipped to lower its loss
        scale, and returns the seconds of each."""
        config, adam, seconds = replay.config, replay.config["optimizer"]["params"], []
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": config["weight_decay"]},
            {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            groups, betas=tuple(adam["betas"]), eps=adam["eps"], fused=True
        )
        self.model.train()
        for batch, step in zip(replay.batches[:count], replay.steps[:count], strict=True):
            if step["skipped"]:
                continue
            start = time.perf_counter()
            for group in optimizer.param_groups:
                group["lr"] = step["lr"]
            optimizer.zero_grad()
            torch.autograd.backward(self.loss(batch))
            torch.nn.utils.clip_grad_norm_(weights, config["gradient_clipping"])
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        return seconds


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.neox8: Neox8 = options.neox8
        self.peer = Peer(options.model)
        self.missed = False

    def evaluate(self, model: object, precision: str = "fp32") -> float:
        data = ["--data", self.options.held_out, "--max-samples", self.options.windows]
        settings = ["--seq-length", WINDOW, "--precision", precision, "--json"]
        return float(json.loads(self.neox8("eval", model, *data, *settings))["loss"])

    def peer_loss(self, peer: Peer) -> float:
        return peer.held_out_loss(self.options.held_out, self.options.windows)

    def row(
        self, what: str, ours: float, theirs: float, bound: float, relative: bool = False
    ) -> None:
        gap = ours / theirs - 1 if relative else ours - theirs
        shown = f"{gap:+.3%} | {bound:.0%}" if relative else f"{gap:+.5f} | {bound}"
        print(f"| {what} | {ours:.5f} | {theirs:.5f} | {shown} |", flush=True)
        self.missed |= not abs(gap) <= bound

    def published(self) -> float:
        ours, theirs = self.evaluate(self.options.model), self.peer_loss(self.peer)
        self.row("As published", ours, theirs, 0.002)
        self.row("The same, neox8 in FP16", self.evaluate(self.options.model, "fp16"), theirs, 0.01)
        return ours

    def replay(self, run: Path, job: list[object]) -> None:
        """Trains the peer as `run` was trained."""
        options = self.options
        for weight in self.peer.model.parameters():
            weight.data *= 1 + options.nudge * torch.randn_like(weight)
        self.peer.train(
            Replay.of(self.neox8, run, job, options.model, options.train), options.steps
        )

    def fine_tuned(self, folder: Path) -> float:
        options, run, export = self.options, folder / "run", folder / "export"
        job: list[object] = [*fixed_recipe("finetune"), "--from", options.model]
        job += ["--data", options.train, "--set", f"train_iters={options.steps}"]
        job += [f"--set={setting}" for setting in options.set]
        self.neox8("train", *job, "--out", run)
        ours = self.evaluate(run)
        print(repr(self.neox8("generate", run, "--prompt", "Once")), file=sys.stderr)
        self.neox8("export", run, "--to", export)

        self.replay(run, job)
        self.row(f"After {options.steps} steps each", ours, self.peer_loss(self.peer), 0.01, True)
        self.row("neox8's run and its export", ours, self.peer_loss(Peer(str(export))), 0.002)
        return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--train", type=Path, required=True, help="JSON Lines to train on")
    parser.add_argument("--held-out", type=Path, required=True, help="JSON Lines to evaluate on")
    parser.add_argument("--steps", type=int, default=40, help="with 0, only evaluate")
    parser.add_argument("--windows", type=int, default=32, help=f"held out, of {WINDOW} tokens")
    parser.add_argument("--nudge", type=float, default=0, help="relative noise in the peer's start")
    parser.add_argument("--set", action="append", default=[], help="passed on to `neox8 train`")
    options = parser.parse_args()

    comparison = Comparison(options)
    print(f"| Held-out loss of {options.model} | neox8 | transformers | Gap | Target |")
    print("|---|---|---|---|---|")
    before = comparison.published()
    if options.steps > 0:
        with tempfile.TemporaryDirectory() as folder:
            if not comparison.fine_tuned(Path(folder)) < before:
                raise SystemExit("the held-out loss did not fall")
    if comparison.missed:
        raise SystemExit("a gap is over its target")


if __name__ == "__main__":
    main()
