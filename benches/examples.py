"""Runs the README's fine-tune on 3,000 short examples, beside transformers' Trainer. Prints a
Markdown table of the exact answers to new prompts, and fails if `eval` is not transformers' loss.

Trainer takes as many steps as neox8, of as many examples as neox8's hold on average, on the same
schedule, in FP32 with AdamW. Both models answer through transformers, each prompt alone.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from command import Neox8
from torch.nn import Module
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

NAMES = "Ada Ben Cleo Dev Eva Finn Gus Hana Ivo Jo Kai Lena Max Nia Omar Pia".split()
THINGS = "lamps chairs kettles books clocks mugs ropes boots pens drums hats keys".split()
TOWNS = "Oslo Lima Cairo Perth Kyoto Turin Quito Leeds Accra Porto".split()
FORMS = [
    "{name} wants {count} {thing} sent to {town}.",
    "Ship {count} {thing} to {name}, who lives in {town}.",
    "From {town}: {name} has ordered {thing}, {count} of them.",
]
TRAINED, HELD_OUT = 3000, 200
# neox8 holds out the last tenth, and packs four samples of this many tokens for each step.
SHARE, SAMPLE = 0.9, 257
SETTINGS = [
    "split=90,10,0",
    "split_shuffle=false",
    "pack_impl=packed",
    "train_micro_batch_size_per_gpu=4",
    "gradient_accumulation_steps=1",
    "train_iters=100",
    "optimizer.params.lr=3e-5",
    "eval_interval=25",
    "eval_iters=4",
    "early_stopping_patience=0",
]

Example = dict[str, str]


def write_examples() -> list[Example]:
    """Distinct orders in words, each answered by its fields in a fixed form."""
    generator, found = random.Random(0), dict[str, str]()
    while len(found) < TRAINED + HELD_OUT:
        name, thing, town = map(generator.choice, [NAMES, THINGS, TOWNS])
        count = generator.randrange(2, 60)
        order = generator.choice(FORMS).format(name=name, count=count, thing=thing, town=town)
        found[f"{order}\nOrder:"] = f" {town} / {thing} x {count} / {name}"
    return [{"prompt": prompt, "completion": answer} for prompt, answer in found.items()]


def load(name: object) -> Module:
    model: Module = AutoModelForCausalLM.from_pretrained(
        str(name), dtype=torch.float32, attn_implementation="eager"
    )
    return model


class Peer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def encode(self, example: Example) -> dict[str, list[int]]:
        prompt = self.tokenizer(example["prompt"]).input_ids
        answer = self.tokenizer(example["completion"]).input_ids + [self.tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    def score(self, model: Module, examples: list[Example]) -> tuple[int, float]:
        """The examples that greedy decoding gets exactly right, and the mean loss of a token."""
        right, losses = 0, []
        model.eval()
        for encoded in map(self.encode, examples):
            ids, labels = (torch.tensor(encoded[key]) for key in ["input_ids", "labels"])
            with torch.no_grad():
                logits = model(ids[None, :-1]).logits[0][labels[1:] >= 0]
            answer = labels[labels >= 0]
            right += bool((logits.argmax(-1) == answer).all())
            losses.append(torch.nn.functional.cross_entropy(logits, answer, reduction="none"))
        return right, float(torch.cat(losses).double().mean())

    def train(self, examples: list[Example], config: dict[str, Any], folder: Path) -> Module:
        encoded = [self.encode(example) for example in examples]
        mean_length = sum(len(example["input_ids"]) for example in encoded) / len(encoded)
        adam = config["optimizer"]["params"]
        arguments = TrainingArguments(
            str(folder),
            max_steps=config["train_iters"],
            per_device_train_batch_size=round(
                config["train_micro_batch_size_per_gpu"] * SAMPLE / mean_length
            ),
            learning_rate=adam["lr"],
            adam_beta1=adam["betas"][0],
            adam_beta2=adam["betas"][1],
            weight_decay=config["weight_decay"],
            max_grad_norm=config["gradient_clipping"],
            lr_scheduler_type="cosine",
            warmup_steps=round(config["warmup"] * config["train_iters"]),
            seed=config["seed"],
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        model, collator = load(self.name), DataCollatorForSeq2Seq(self.tokenizer)
        trainer: Any = Trainer(model, arguments, collator, encoded)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return model


def compare(options: argparse.Namespace, seed: int, folder: Path) -> None:
    examples, neox8, peer = write_examples(), options.neox8, Peer(options.model)
    data, held_out, run = folder / "my.jsonl", folder / "held-out.jsonl", folder / "run"
    for path, part in [(data, examples[:TRAINED]), (held_out, examples[TRAINED:])]:
        path.write_text("".join(json.dumps(example) + "\n" for example in part))

    started = time.monotonic()
    job = ["--from", options.model, "--data", data, "--out", run]
    settings = [*SETTINGS, f"seed={seed}", *options.set]
    neox8("train", *job, *(f"--set={setting}" for setting in settings))
    our_time = time.monotonic() - started
    loss = json.loads(neox8("eval", run, "--step=last", "--data", held_out, "--json"))["loss"]
    neox8("export", run, "--step=last", "--to", folder / "export")
    ours, export_loss = peer.score(load(folder / "export"), examples[TRAINED:])

    config = json.loads((run / (run / "latest").read_text() / "neox_config.json").read_text())
    started = time.monotonic()
    model = peer.train(examples[: round(SHARE * TRAINED)], config, folder / "trainer")
    their_time = time.monotonic() - started
    theirs, their_loss = peer.score(model, examples[TRAINED:])
    print(
        f"| {seed} | {ours} | {theirs} | {loss:.6f} | {export_loss:.6f} | {their_loss:.6f} "
        f"| {our_time:.0f} | {their_time:.0f} |",
        flush=True,
    )
    if not abs(loss - export_loss) <= 1e-4:
        raise SystemExit("`eval` is not transformers' loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1234])
    parser.add_argument("--set", action="append", default=[], help="passed on to `neox8 train`")
    options = parser.parse_args()
    print(
        f"| Seed | Right of {HELD_OUT}: neox8 | Trainer | Loss: `eval` | Its export in "
        "transformers | Trainer's model | Seconds: neox8 | Trainer |"
    )
    print("|---" * 8 + "|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            compare(options, seed, Path(folder))


if __name__ == "__main__":
    main()
