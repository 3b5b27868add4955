"""Fine-tunes a published model with the `qlora` recipe, and holds its held-out loss against peft's
over the same NF4 weights. Prints a Markdown table, and fails if the gap is over its target.

peft starts from neox8's adapters and takes the same batches at the same learning rates, in FP32
with AdamW. bitsandbytes quantises its blocks' matrices, and its token table and head stay floats.
Both files hold a JSON object with `text` on each line.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from bitsandbytes import functional
from command import Neox8
from finetune import RATES, WINDOW, Peer, Replay
from peft import PeftModel

TARGET = 0.005
SETTINGS = (
    f"split=1,0,0 eval_iters=0 optimizer.params.lr={RATES['lora']} checkpoint_activations=false "
    "train_micro_batch_size_per_gpu=1 gradient_accumulation_steps=1 extra_save_iters=[0]"
)


def round_to_nf4(model: torch.nn.Module) -> None:
    """A `Linear4bit` decodes its weight to these very values before each product."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and ".layers." in name:
            packed, state = functional.quantize_4bit(
                weight.data, quant_type="nf4", compress_statistics=True
            )
            weight.data = functional.dequantize_4bit(packed, state).view_as(weight)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.neox8: Neox8 = options.neox8

    def loss(self, model: object, precision: str) -> float:
        data = ["--data", self.options.held_out, "--max-samples", self.options.windows]
        settings = ["--seq-length", WINDOW, "--precision", precision, "--device", "cpu", "--json"]
        return float(json.loads(self.neox8("eval", model, *data, *settings))["loss"])

    def job(self, base: str) -> list[object]:
        options = self.options
        settings = f"{SETTINGS} train_iters={options.steps} quantization.lora.base={base}"
        flags = [f"--set={setting}" for setting in settings.split()]
        return ["--recipe=qlora", "--from", options.model, "--data", options.train, *flags]

    def train(self, base: str, run: Path) -> None:
        self.neox8("train", *self.job(base), "--device=cpu", "--out", run)

    def peft_loss(self, run: Path, start: Path) -> float:
        """After the steps of `run`. The folder `start` is for the adapters that it began with."""
        options, peer = self.options, Peer(self.options.model)
        self.neox8("export", run, "--step", 0, "--to", start, "--adapter", "--precision", "fp32")
        round_to_nf4(peer.model)
        peer.model = PeftModel.from_pretrained(peer.model, start, is_trainable=True)
        replay = Replay.of(self.neox8, run, self.job("nf4"), options.model, options.train)
        peer.train(replay, options.steps)
        return peer.held_out_loss(options.held_out, options.windows)


def row(what: str, ours: float, against: float) -> float:
    gap = ours / against - 1
    print(f"| {what} | {ours:.4f} | {against:.4f} | {gap:+.2%} |", flush=True)
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--train", type=Path, required=True, help="JSON Lines to train on")
    parser.add_argument("--held-out", type=Path, required=True, help="JSON Lines to evaluate on")
    parser.add_argument("--steps", type=int, default=300, help="with 0, only evaluate")
    parser.add_argument("--windows", type=int, default=32, help=f"held out, of {WINDOW} tokens")
    options = parser.parse_args()

    bench = Bench(options)
    print(f"| Held-out loss of {options.model} | NF4 | Against | Gap |\n|---|---|---|---|")
    row("As published, against FP32", *(bench.loss(options.model, it) for it in ("nf4", "fp32")))
    if options.steps == 0:
        return
    with tempfile.TemporaryDirectory() as folder:
        run, floats, start = (Path(folder, name) for name in ("nf4", "float", "start"))
        bench.train("nf4", run)
        ours = bench.loss(run, "nf4")
        gap = row("Fine-tuned, against peft over NF4", ours, bench.peft_loss(run, start))
        bench.train("float", floats)
        row("Fine-tuned, against LoRA over floats", ours, bench.loss(floats, "fp32"))
    if not abs(gap) <= TARGET:
        raise SystemExit(f"the gap to peft is over {TARGET:.1%}")


if __name__ == "__main__":
    main()
