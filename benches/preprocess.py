"""Times `neox8 preprocess` beside the `tokenizers` library's batch encoding, on the same cores.

neox8 is timed as a whole process: it loads the tokenizer, reads and parses the file, and writes
its output to disk. The library is timed on `encode_batch_fast` alone, with the texts in memory
and a newly loaded tokenizer. The two take turns, each keeps its best round, and their ids must
agree.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

# Of an .idx file: where the id type's code and the documents' lengths are.
ID_TYPE_OFFSET, LENGTHS_OFFSET = 17, 34
ID_TYPES = {4: "<i4", 8: "<u2"}


def run_library(tokenizer_file: Path, texts: list[str]) -> tuple[float, list[np.ndarray]]:
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    start = time.perf_counter()
    encodings = tokenizer.encode_batch_fast(texts)
    seconds = time.perf_counter() - start
    return seconds, [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]


def run_neox8(binary: Path, tokenizer_file: Path, corpus: Path, prefix: Path) -> float:
    flags = ["--input", corpus, "--output-prefix", prefix, "--tokenizer", tokenizer_file]
    start = time.perf_counter()
    subprocess.run([binary, "preprocess", *map(str, flags)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def check_ids(prefix: Path, expected: list[np.ndarray]) -> None:
    index = Path(f"{prefix}_text_document.idx").read_bytes()
    lengths = np.frombuffer(index, "<i4", len(expected), LENGTHS_OFFSET)
    ids = np.fromfile(f"{prefix}_text_document.bin", ID_TYPES[index[ID_TYPE_OFFSET]])
    same_lengths = np.array_equal(lengths, [len(document) for document in expected])
    if not (same_lengths and np.array_equal(ids, np.concatenate(expected))):
        raise SystemExit("neox8 and the library give different ids")


def compare(binary: Path, tokenizer_file: Path, corpus: Path, rounds: int, scratch: Path) -> str:
    with corpus.open(encoding="utf-8") as lines:
        texts = [text for line in lines if line.strip() and (text := json.loads(line)["text"])]
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run_neox8(binary, tokenizer_file, corpus, scratch / "out"))
        seconds, ids = run_library(tokenizer_file, texts)
        theirs.append(seconds)
        check_ids(scratch / "out", ids)
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    speeds = f"{megabytes / min(ours):.1f} | {megabytes / min(theirs):.1f}"
    return f"| {corpus.name} | {megabytes:.1f} | {speeds} | {min(theirs) / min(ours):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of neox8")
    parser.add_argument(
        "corpora",
        type=Path,
        nargs="+",
        help="JSON Lines with a `text` field; text that repeats itself flatters neox8",
    )
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-14m", help="a hub name or a file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    source = tokenizers.Tokenizer
    load = source.from_file if Path(args.tokenizer).is_file() else source.from_pretrained
    tokenizer = load(args.tokenizer)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    print(f"tokenizers {tokenizers.__version__}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Corpus | MB of text | neox8, MB/s | tokenizers, MB/s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        tokenizer_file = scratch / "tokenizer.json"
        tokenizer.save(str(tokenizer_file))
        for corpus in args.corpora:
            row = compare(args.binary.resolve(), tokenizer_file, corpus, args.rounds, scratch)
            print(row, flush=True)


if __name__ == "__main__":
    main()
