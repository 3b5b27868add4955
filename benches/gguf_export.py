"""Exports models to GGUF, checks them in llama.cpp, and prints a Markdown table of perplexities.

With the FP16 file, llama.cpp must give neox8's token ids and greedy text, and the prompt that
transformers makes of a chat. Two texts may part only where transformers finds both tokens about as
likely, and the table counts those that do. Q8_0 must be within 1% of FP16's perplexity.

llama.cpp's programs must be on the PATH. The data holds a JSON object with `text` on each line.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from command import Neox8
from transformers import AutoModelForCausalLM, AutoTokenizer

AWKWARD = (
    "It's 12345.678 o'clock; WE'LL see!\n\n\tdef f(x):\r\n        return x**2  # naïve 日本語 🙂‍↔️"
    f"{' ' * 30}½²³ <|endoftext|> <|im_start|>user\n\u00a0«Привет» \\n\x7f  "
)
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "In 1969 , the band released"]
QUESTION = "What is a transformer?"
PRECISIONS = ["fp16", "q8_0", "q4_0"]
NEW_TOKENS = 48
# In nats. llama.cpp rounds activations to FP16, which moves pythia-70m's logits by about 0.002.
TIE = 0.01


def llama(program: str, model: Path, *arguments: object, text: str = "") -> tuple[str, str]:
    """What the program prints, and what it logs."""
    command = [f"llama-{program}", "-m", str(model), *map(str, arguments)]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    output, log = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if done.returncode != 0:
        raise SystemExit(f"{command} failed:\n{log}")
    return output, log


def check_tokens(neox8: Neox8, folder: Path, text: str) -> None:
    (folder / "text.jsonl").write_text(json.dumps({"text": text}))
    files = ["--input", folder / "text.jsonl", "--output-prefix", folder / "ids"]
    neox8("preprocess", "--tokenizer", folder / "hf/tokenizer.json", *files)
    ours = np.fromfile(folder / "ids_text_document.bin", dtype=np.uint16).tolist()
    ids, _ = llama("tokenize", folder / "fp16.gguf", "--stdin", "--no-escape", "--ids", text=text)
    if ours != json.loads(ids):
        raise SystemExit(f"neox8 gave the ids {ours}, and llama.cpp {ids}")


def margin(folder: Path, prompt: str, texts: list[str]) -> float:
    """The difference between the logits of the tokens at which two continuations part."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    one, other = (tokenizer(prompt + text).input_ids + [tokenizer.eos_token_id] for text in texts)
    at = next(at for at in range(len(one)) if one[at] != other[at])
    logits = model(torch.tensor([one[:at]])).logits[0, -1].detach()
    return abs(float(logits[one[at]] - logits[other[at]]))


def is_same_text(neox8: Neox8, model: str, folder: Path, prompt: str, *given: str) -> bool:
    """`given` is how llama.cpp comes by the prompt."""
    output = folder / "samples.jsonl"
    neox8("generate", model, "--prompt", prompt, "--max-tokens", NEW_TOKENS, "--output", output)
    greedy = ["-n", NEW_TOKENS, "--temp", 0, "-c", 512, "--no-escape", "--no-display-prompt"]
    text, _ = llama("completion", folder / "fp16.gguf", *greedy, *given)
    ours: str = json.loads(output.read_bytes())["text"].rstrip()
    theirs = text.replace(" [end of text]", "").rstrip()
    if not ours or ours != theirs and not margin(folder / "hf", prompt, [ours, theirs]) < TIE:
        raise SystemExit(f"after {prompt!r}, neox8 gave {ours!r}, and llama.cpp {theirs!r}")
    return ours == theirs


def perplexity(file: Path, text: Path, chunks: int) -> float:
    """Over the second half of each chunk of 512 tokens."""
    logs = llama("perplexity", file, "-f", text, "-c", 512, "-b", 512, "--chunks", chunks)
    return float(re.findall(r"Final estimate: PPL = (\S+)", "".join(logs))[0])


def check(neox8: Neox8, model: str, folder: Path, text: str, chunks: int) -> str:
    neox8("export", model, "--to", folder / "hf")
    files = [folder / f"{precision}.gguf" for precision in PRECISIONS]
    for file in files:
        neox8("export", model, "--to", file, "--precision", file.stem)

    check_tokens(neox8, folder, AWKWARD + text)
    same = [is_same_text(neox8, model, folder, it, "-no-cnv", "-p", it) for it in PROMPTS]
    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "hf")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        same.append(is_same_text(neox8, model, folder, prompt, "--jinja", "-st", "-p", QUESTION))

    (folder / "text.txt").write_text(text)
    full, q8_0, _ = figures = [perplexity(file, folder / "text.txt", chunks) for file in files]
    if not abs(q8_0 / full - 1) < 0.01:
        raise SystemExit(f"{model}: the perplexity is {full} in FP16, but {q8_0} in Q8_0")
    cells = [
        f"{figure:.3f} ({figure / full - 1:+.2%}), {file.stat().st_size / 1e6:.0f} MB"
        for figure, file in zip(figures, files, strict=True)
    ]
    return f"| {model} | {sum(same)} of {len(same)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Neox8.add_option(parser)
    parser.add_argument("models", nargs="+", help="runs, folders or hub names, of 16-bit ids")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens")
    options = parser.parse_args()
    documents = (json.loads(line)["text"] for line in options.data.read_bytes().splitlines())
    # Eight characters for each token are more than enough.
    text = "".join(documents)[: 8 * 512 * options.chunks]

    print("| Model | Same text | FP16 | Q8_0 | Q4_0 |\n|---|---|---|---|---|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print(check(options.neox8, model, Path(folder), text, options.chunks), flush=True)


if __name__ == "__main__":
    main()
