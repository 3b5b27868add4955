"""Times fine-tuning on short conversations, in neox8 or in trl, and prints one line of JSON.

Both take steps of trl's default size, and count only the answers in the loss. Conversations differ
in length, so the one figure in `seconds` is the mean of the steps after a warm-up.
"""

import argparse
import itertools
import json
import os
import re
import resource
import statistics
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import tasks
from command import Neox8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 8
# `torch.compile` compiles again when it meets a second length.
WARM_UP, TIMED = 3, 10
# The seconds of each step, the model's parameters without any adapters, and the peak in bytes.
Result = tuple[list[float], int, int]


def conversations() -> list[dict[str, object]]:
    random = Random(0)
    examples = [random.choice(tasks.UNSEEN)(random) for _ in range(EXAMPLES * (WARM_UP + TIMED))]
    return [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for question, answer in examples
    ]


def run_neox8(options: argparse.Namespace, folder: Path) -> Result:
    os.environ["NEOX8_CACHE"] = str(folder)
    data = folder / "conversations.jsonl"
    data.write_text("".join(json.dumps(it) + "\n" for it in conversations()), encoding="utf-8")
    settings = f"train_batch_size={EXAMPLES} train_epochs=1 split=1,0,0 eval_iters=0 log_interval=1"
    job = ["--recipe", options.recipe, "--from", MODEL, "--data", data, "--device", "cpu"]
    flags = [f"--set={setting}" for setting in settings.split()]
    log = options.neox8("train", *job, *flags, "--out", folder / "run")
    seconds = [float(it) / 1e3 for it in re.findall(r"per iteration \(ms\): (\S+)", log)]
    parameters = json.loads((folder / "run/run.json").read_bytes())["parameters"]
    return seconds, parameters, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def run_trl(options: argparse.Namespace, folder: Path) -> Result:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    dtype = "bfloat16" if options.bf16 == "weights" else "float32"
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    parameters = model.num_parameters()
    config = SFTConfig(
        str(folder),
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        num_train_epochs=1,
        per_device_train_batch_size=EXAMPLES,
        gradient_checkpointing=False,
        bf16=options.bf16 == "autocast",
    )
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = SFTTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(conversations()),
        peft_config=adapters if options.recipe == "lora" else None,
    )
    if options.bf16 == "weights":
        # peft has made its adapters FP32.
        trainer.model.bfloat16()
    if options.compile:
        # The blocks are alike, so they are compiled once.
        for block in model.model.layers:
            block.compile(mode=options.compile)
    ends = [time.perf_counter()]
    clock: Any = TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    return seconds, parameters, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    trainers = {"neox8": run_neox8, "trl": run_trl}
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("recipe", choices=["finetune", "lora"])
    parser.add_argument("--bf16", choices=["autocast", "weights"], help="for trl")
    parser.add_argument("--compile", metavar="MODE", help="for trl: torch.compile, in this mode")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds, parameters, peak = trainers[options.trainer](options, Path(folder))
    if len(seconds) != WARM_UP + TIMED:
        raise SystemExit(f"{options.trainer} took {len(seconds)} steps, not {WARM_UP + TIMED}")
    report = {"parameters": parameters, "examples": EXAMPLES, "peak_bytes": peak}
    print(json.dumps(report | {"seconds": [statistics.mean(seconds[WARM_UP:])]}))


if __name__ == "__main__":
    main()
