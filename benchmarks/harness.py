"""Interleaved timing, so that every contender meets the same machine."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import optax


def race(
    contenders: dict[str, Callable[[], Any]], rounds: int = 15, least: float = 0.005, queue: int = 1
) -> dict[str, float]:
    """Returns each contender's median seconds a call, after one call to warm it up.

    The order rotates from round to round. Calls are repeated to fill ``least`` seconds.
    It waits only for the last of every ``queue`` calls, so that a device is kept busy.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for call in contenders.values():
        jax.block_until_ready(call())
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - start < least:
                for _ in range(queue - 1):
                    contenders[name]()
                jax.block_until_ready(contenders[name]())
                calls += queue
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main(
    description: str, sections: list[Callable], weights: float, argv: list[str] | None = None
) -> None:
    """Runs the sections that the command line names, or all, each given ``--weights``."""
    names = [section.__name__ for section in sections]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(names))
    parser.add_argument("--weights", type=float, default=weights, help="default: %(default)g")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(names):
        parser.error(f"no section {sorted(unknown)}; choose from {names}")
    if not 1 <= args.weights < float("inf"):
        parser.error(f"--weights is {args.weights:g}, but must be a number from 1 up")
    print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}")
    for section in sections:
        if section.__name__ in (args.sections or names):
            print(f"\n{section.__doc__}")
            section(args.weights)
