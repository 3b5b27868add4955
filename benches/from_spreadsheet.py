"""Runs `train`, `eval` and `export` on the unseen tasks with no setting, beside trl's SFTTrainer at
its defaults and llama.cpp. Prints a Markdown table of exact answers, or one of speed and memory.

Both trainers get the same 300 examples, and are scored by `neox8 eval` on 100 others. llama.cpp's
server answers those through its chat endpoint, so with the template that the export carries.
"""

import argparse
import csv
import json
import math
import os
import resource
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tasks
from command import Neox8

TASKS = {task.__name__: task for task in tasks.UNSEEN}
STEP_EXAMPLES = 4
TIMED_STEPS = 12
STARTUP_SECONDS = 120


def rows(table: Path) -> list[tasks.Example]:
    with table.open(newline="", encoding="utf-8") as file:
        return [(question, answer) for question, answer in list(csv.reader(file))[1:]]


def train_trl(model: str, table: Path, out: Path, settings: dict[str, Any]) -> tuple[float, int]:
    """Examples a second in its training loop, and the resident peak in bytes."""
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import SFTConfig, SFTTrainer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)

    def said(role: str, text: str) -> object:
        return [{"role": role, "content": text}] if tokenizer.chat_template else text

    records = [
        {"prompt": said("user", q), "completion": said("assistant", a)} for q, a in rows(table)
    ]
    config = SFTConfig(str(out), use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    trainer = SFTTrainer(model, args=config, train_dataset=Dataset.from_list(records))
    trainer.remove_callback(PrinterCallback)
    speed = trainer.train().metrics["train_samples_per_second"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    trainer.save_model(str(out))
    return speed, peak


def run_trl(model: str, table: Path, out: Path, **settings: object) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(train_trl, model, table, out, settings).result()


def llama_answers(model: Path, questions: list[str]) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(question: str) -> str:
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": 64,
        }
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        with client.open(url, json.dumps(body).encode()) as reply:
            return str(json.load(reply)["choices"][0]["message"]["content"]).strip()

    command = ["llama-server", "-m", str(model), "--port", str(port), "-c", "512"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(STARTUP_SECONDS):
                try:
                    client.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(1)
            return [ask(question) for question in questions]
        finally:
            server.terminate()


def answers(options: argparse.Namespace, task: tasks.Task, folder: Path) -> None:
    neox8, (train, held_out), fields = options.neox8, tasks.write(task, folder), tasks.FIELDS
    run, gguf, output = folder / "run", folder / "mine.gguf", folder / "answers.jsonl"

    def score(model: Path) -> int:
        data = ["--data", held_out, "--fields", fields]
        return int(json.loads(neox8("eval", model, *data, "--exact-match", "--json"))["right"])

    neox8("train", "--from", options.model, "--data", train, "--fields", fields, "--out", run)
    neox8("export", run, "--to", gguf)
    neox8("generate", run, "--prompts", held_out, "--max-tokens", 64, "--output", output)
    ours = [json.loads(line)["text"].strip() for line in output.read_bytes().splitlines()]
    theirs = llama_answers(gguf, [question for question, _ in rows(held_out)])
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    print(f"| {task.__name__} | {score(run)} | {same} |", end="", flush=True)
    run_trl(options.model, train, folder / "trl")
    print(f" {score(folder / 'trl')} |", flush=True)


def cost(options: argparse.Namespace, task: tasks.Task, folder: Path) -> None:
    """neox8's time is that of its whole process, with loading, validation and saving."""
    train, _ = tasks.write(task, folder)
    job = ["--from", options.model, "--data", train, "--fields", tasks.FIELDS, "--device", "cpu"]
    start = time.perf_counter()
    options.neox8("train", *job, "--out", folder / "run")
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    manifest = folder / "run" / (folder / "run/latest").read_text().strip() / "manifest.json"
    last = json.loads(manifest.read_bytes())
    epochs = last["steps"] // math.ceil(last["training_samples"] / STEP_EXAMPLES)
    examples = last["training_samples"] * epochs * last["step"] / last["steps"]
    results = {"neox8": (examples / seconds, peak)}
    short = {"bf16": False, "max_steps": TIMED_STEPS}
    for name, settings in {
        "trl, FP32": short,
        "The same without gradient checkpointing": short | {"gradient_checkpointing": False},
        "That with BF16 autocast": {"max_steps": TIMED_STEPS, "gradient_checkpointing": False},
    }.items():
        results[name] = run_trl(options.model, train, folder / "trl", **settings)
    for name, (speed, peak) in results.items():
        print(f"| {name} | {speed:.1f} | {peak / 2**20:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--cost", action="store_true", help="time the first task instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEOX8_CACHE"] = scratch
        if options.cost:
            print("| Trainer | Examples/s | Peak, MiB |\n|---|---|---|")
            return cost(options, TASKS[options.tasks[0]], Path(scratch))
        print("| Task | neox8 | The same from llama.cpp | trl |\n|---|---|---|---|")
        for name in options.tasks:
            with tempfile.TemporaryDirectory() as folder:
                answers(options, TASKS[name], Path(folder))


if __name__ == "__main__":
    main()
