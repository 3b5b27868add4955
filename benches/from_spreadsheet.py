"""Runs `train`, `eval` and `export` on the unseen tasks with no setting, beside trl's SFTTrainer at
its defaults and llama.cpp. Prints a Markdown table of exact answers.

Both trainers get the same 300 examples, and are scored by `neox8 eval` on 100 others. llama.cpp's
server answers those through its chat endpoint, so with the template that the export carries.
"""

import argparse
import csv
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import tasks
from command import Neox8

TASKS = {task.__name__: task for task in tasks.UNSEEN}
STARTUP_SECONDS = 120


def rows(table: Path) -> list[tasks.Example]:
    with table.open(newline="", encoding="utf-8") as file:
        return [(question, answer) for question, answer in list(csv.reader(file))[1:]]


def train_trl(model: str, table: Path, out: Path) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import SFTConfig, SFTTrainer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)

    def said(role: str, text: str) -> object:
        return [{"role": role, "content": text}] if tokenizer.chat_template else text

    records = [
        {"prompt": said("user", q), "completion": said("assistant", a)} for q, a in rows(table)
    ]
    config = SFTConfig(str(out), use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = SFTTrainer(model, args=config, train_dataset=Dataset.from_list(records))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model(str(out))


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
    train_trl(options.model, train, folder / "trl")
    print(f" {score(folder / 'trl')} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEOX8_CACHE"] = scratch
        print("| Task | neox8 | The same from llama.cpp | trl |\n|---|---|---|---|")
        for name in options.tasks:
            with tempfile.TemporaryDirectory() as folder:
                answers(options, TASKS[name], Path(folder))


if __name__ == "__main__":
    main()
