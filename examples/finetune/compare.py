"""Compares the setups on the language reference that ships with Python.

``loss [OPTIONS]`` fine-tunes with each, in a process of its own, for held-out loss and peak memory.
``time`` races their steps in one process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax

from benchmarks.harness import race
from examples.finetune import model, text, train

MANUAL = "\n".join(dict.fromkeys(topics.values()))


def compare_losses(setups: list[str], options: list[str]) -> None:
    print("| Setup | Held-out loss before | After | Peak memory |\n|---|---|---|---|")
    for setup in setups:
        with tempfile.TemporaryDirectory() as out:
            file = Path(out, "manual.txt")
            file.write_text(MANUAL, "utf-8")
            command = [sys.executable, "-m", "examples.finetune", str(file), "--out", out]
            command += ["--setup", setup, "--checkpoint-every", "0", *options]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                printed = child.stdout.read()
                _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"The run with --setup {setup} failed.")
        result = json.loads(printed)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        before, after = result["loss_before"], result["loss_after"]
        print(f"| {setup} | {before:.4f} | {after:.4f} | {peak:.2f} GB |", flush=True)


def _stepper(settings: train.Settings) -> Callable[[], Any]:
    folder = model.fetch(settings.model)
    config, tx = model.read_config(folder), train.optimizer(settings)
    tokens = text.tokenize(MANUAL, folder / model.TOKENIZER)
    windows, _ = text.split(tokens, settings.length, settings.held_out)
    params = train.first_weights(settings, folder)
    state = tx.init(params)
    held = sum(x.nbytes for x in jax.tree.leaves((params, state)))
    print(f"{settings.setup}: {held / 1e9:.2f} GB of weights and state", flush=True)

    def step() -> Any:
        nonlocal params, state
        _, (params, state) = train.take_step(config, settings, tx, (params, state), windows, 0)
        return params

    return step


def compare_times(setups: list[str]) -> None:
    times = race({setup: _stepper(train.Settings(setup=setup)) for setup in setups}, rounds=7)
    for setup, seconds in times.items():
        print(f"{setup}: {seconds:.2f} s a step, {seconds / times[setups[0]]:.2f} of {setups[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["loss", "time"])
    parser.add_argument("--setups", nargs="+", choices=train.SETUPS, default=list(train.SETUPS))
    given, rest = parser.parse_known_args()
    if given.what == "loss":
        compare_losses(given.setups, rest)
    elif rest:
        parser.error(f"time races the default settings, and takes no {' '.join(rest)}")
    else:
        compare_times(given.setups)
