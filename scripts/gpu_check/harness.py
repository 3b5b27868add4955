"""Runs the bundle's programs against a deadline, and writes the results as they come."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
CORPUS = "text_text_document"


class Failure(Exception):
    """Why a part ended early, with the end of what its program printed."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.tail = "".join(f"\n    {line[:300]}" for line in output.strip().splitlines()[-20:])


class Absent(Exception):
    """Why a part cannot run on this machine. It has then neither passed nor failed."""


@dataclass
class Check:
    results: Path
    jobs: int
    # At tiny sizes, with PyTorch on the CPU: to try the check itself on the simulated device.
    rehearses: bool
    deadline: float

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.results.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def run(self, command: Sequence[str | Path], env: dict[str, str] | None = None) -> list[str]:
        """The standard output and error of a command that succeeds before the deadline."""
        name, left = Path(command[0]).name, self.deadline - time.monotonic()
        if left <= 0:
            raise Failure(f"timed out before `{name}` could start")
        try:
            done = subprocess.run(command, env=env, cwd=BUNDLE, capture_output=True, timeout=left)
        except subprocess.TimeoutExpired as late:
            output = (late.stdout or b"") + (late.stderr or b"")
            raise Failure(f"`{name}` timed out", output.decode(errors="replace")) from late
        except OSError as error:
            raise Failure(f"`{name}` could not start: {error}") from error
        streams = [stream.decode(errors="replace") for stream in [done.stdout, done.stderr]]
        if done.returncode != 0:
            raise Failure(f"`{name}` exited with {done.returncode}", "".join(streams))
        return streams

    def ours(self, program: str, *arguments: str, under: Sequence[str] = ()) -> str:
        """The standard output of a program of ours, which must not warn of a slow path or panic."""
        libraries = [os.environ.get("LD_LIBRARY_PATH"), str(BUNDLE / "lib")]
        env = os.environ | {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "NEOX8_FIXTURES": str(BUNDLE / "fixtures"),
            "XDG_CACHE_HOME": str(BUNDLE / "cache"),
        }
        output, errors = self.run([*under, BUNDLE / "bin" / program, *arguments], env)
        if any(sign in errors for sign in ["slower", "without `cuda_graph`", " panicked at "]):
            raise Failure(f"`{program}` took a slow path or panicked", errors)
        return output

    def corpus(self) -> str:
        """The prefix of the bundle's text as Pythia's tokens."""
        if not (BUNDLE / f"{CORPUS}.idx").exists():
            flags = "--input text --output-prefix text --tokenizer tokenizer.json --append-eod"
            self.ours("neox8", "preprocess", *flags.split())
        return CORPUS


def last_json(output: str) -> dict[str, Any]:
    try:
        figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise Failure("a program did not end with a line of JSON", output) from error
    return figures
