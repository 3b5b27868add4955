"""Runs the neox8 binary for the scripts that compare it with transformers."""

import argparse
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Neox8:
    binary: str

    @staticmethod
    def add_option(parser: argparse.ArgumentParser) -> None:
        default = Neox8(str(ROOT / "target/release/neox8"))
        parser.add_argument("--neox8", type=Neox8, default=default, help="the binary to run")

    def __call__(self, *arguments: object) -> str:
        """What the command prints. If it fails, so does the script."""
        command = [self.binary, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        if done.returncode != 0:
            raise SystemExit(f"`{shlex.join(command)}` failed:\n{done.stderr}")
        return done.stdout
