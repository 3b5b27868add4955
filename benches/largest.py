"""Measures the whole process's peak for the recipes that need least memory, on a CPU under Linux.

Each case takes two real steps of one sample, and saves. Pythia's 410M model is the published one.
The larger shapes get random weights in a temporary folder, two bytes for each parameter, so the 12B
case needs 30 GB of disk with its checkpoint. A run that goes over its cap is killed. The exit
status is 1 then, and if a plan is more than 10% from the peak.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from command import ROOT, Neox8

TOLERANCE = 0.10
MIB, GIB = 1 << 20, 1 << 30
PUBLISHED = "EleutherAI/pythia-410m"
PUBLISHED_PARAMETERS = 405_334_016
SETTINGS = (
    "train_iters=2 eval_iters=0 split=1,0,0 train_micro_batch_size_per_gpu=1 "
    "gradient_accumulation_steps=1 fp16.initial_scale_power=6"
)


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    vocab: int

    def tensors(self) -> Iterator[tuple[str, list[int]]]:
        width = self.hidden
        layers = {"final_layer_norm": [width]}
        for block in range(self.layers):
            layers |= {
                f"layers.{block}.input_layernorm": [width],
                f"layers.{block}.post_attention_layernorm": [width],
                f"layers.{block}.attention.query_key_value": [3 * width, width],
                f"layers.{block}.attention.dense": [width, width],
                f"layers.{block}.mlp.dense_h_to_4h": [4 * width, width],
                f"layers.{block}.mlp.dense_4h_to_h": [width, 4 * width],
            }
        yield "gpt_neox.embed_in.weight", [self.vocab, width]
        yield "embed_out.weight", [self.vocab, width]
        for layer, shape in layers.items():
            yield f"gpt_neox.{layer}.weight", shape
            yield f"gpt_neox.{layer}.bias", shape[:1]

    def write(self, folder: Path) -> None:
        """A folder of transformers in FP16. It may not fit in memory, so it goes in pieces."""
        folder.mkdir()
        config = {
            "model_type": "gpt_neox",
            "dtype": "float16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": 4 * self.hidden,
            "num_attention_heads": self.heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 2048,
        }
        (folder / "config.json").write_text(json.dumps(config))
        entries, end = {}, 0
        for name, shape in self.tensors():
            start, end = end, end + 2 * math.prod(shape)
            entries[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        # Drawing every weight afresh would take longer than the run, so they are runs of one pool.
        random, run = np.random.default_rng(0), 1 << 20
        pool = random.normal(0, math.sqrt(0.4 / self.hidden), 4 * run).astype("<f2")
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, shape in self.tensors():
                count = math.prod(shape)
                if len(shape) == 1:
                    file.write(np.full(count, name.endswith("weight"), "<f2").tobytes())
                    continue
                for done in range(0, count, run):
                    file.write(pool[random.integers(3 * run) :][: min(run, count - done)].tobytes())


@dataclass(frozen=True)
class Case:
    recipe: str
    tokens: int
    cap: int
    # None for the published model.
    shape: Shape | None = None


CASES = {
    "410m-lean": Case("lean", 128, int(3.2 * PUBLISHED_PARAMETERS)),
    "410m-qlora": Case("qlora", 128, int(1.3 * PUBLISHED_PARAMETERS)),
    "2.8b-lean": Case("lean", 512, 8 * GIB, Shape(32, 2560, 32, 50_304)),
    "12b-qlora": Case("qlora", 512, 8 * GIB, Shape(36, 5120, 40, 50_688)),
}


def peak_under(cap: int, command: list[str]) -> int:
    """The largest resident set of `command`, which is killed if that passes `cap`."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            if pages * os.sysconf("SC_PAGE_SIZE") > cap:
                process.kill()
            time.sleep(0.1)
        process.returncode, peak = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_maxrss * 1024
        if process.returncode != 0:
            log.seek(0)
            raise SystemExit(f"`neox8 train` failed with a peak of {peak:,} bytes:\n{log.read()}")
    return peak


def check(neox8: Neox8, name: str, data: str, scratch: Path) -> bool:
    """Prints the case's row, and says whether it meets its targets."""
    case, model, run = CASES[name], scratch / "model", scratch / "run"
    flags = ["--recipe", case.recipe, "--data", data, "--device=cpu", f"--memory={case.cap}B"]
    flags += [f"--set={setting}" for setting in f"{SETTINGS} seq_length={case.tokens}".split()]
    if case.shape:
        case.shape.write(model)
    flags += ["--from", str(model) if case.shape else PUBLISHED, "--tokenizer", PUBLISHED]
    peak = peak_under(case.cap, [neox8.binary, "train", *flags, "--out", str(run)])
    plan = json.loads(neox8("plan", *flags, "--json"))
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row and not row["skipped"]]
    if len(losses) != 2 or not all(map(math.isfinite, losses)):
        raise SystemExit(f"{name} did not make two updates: their losses are {losses}")
    for folder in [model, run]:
        shutil.rmtree(folder, ignore_errors=True)

    parameters: int = plan["parameters"]
    error: float = plan["peak_bytes"] / peak - 1
    sizes = " | ".join(f"{size / MIB:,.0f}" for size in [case.cap, peak, plan["peak_bytes"]])
    figures = f"{parameters:,} | {case.tokens} | {peak / parameters:.2f} | {sizes} | {error:+.1%}"
    print(f"| {name} | {figures} |", flush=True)
    return peak <= case.cap and abs(error) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()

    print("| Case | Parameters | Tokens | Peak, B/p | Cap, MiB | Peak, MiB | Plan, MiB | Error |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # Which text it is makes no difference to memory.
        prefix, tokenizer = Path(scratch, "docs"), ["--tokenizer", PUBLISHED]
        options.neox8("preprocess", "--input", ROOT / "docs", "--output-prefix", prefix, *tokenizer)
        data = f"{prefix}_text_document"
        met = [check(options.neox8, name, data, Path(scratch)) for name in options.only]
    if not all(met):
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
