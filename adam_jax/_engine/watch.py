"""Ways to reach our optimizers inside a transformation that hides its links."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax


class Watch:
    """Collects what optimizers report while a ``with`` block runs."""

    def __init__(self, name: str) -> None:
        self._reports: contextvars.ContextVar[list | None] = contextvars.ContextVar(
            name, default=None
        )

    @contextlib.contextmanager
    def __call__(self) -> Iterator[list[Any]]:
        reports: list[Any] = []
        token = self._reports.set(reports)
        try:
            yield reports
        finally:
            self._reports.reset(token)

    @property
    def is_on(self) -> bool:
        return self._reports.get() is not None

    def report(self, what: object) -> bool:
        """Returns whether anyone is watching."""
        if (reports := self._reports.get()) is not None:
            reports.append(what)
        return reports is not None


# Each `Hyper` of an optimizer that is built.
building = Watch("building")
# `init` returns the optimizer itself. That shows where in a state it stands.
locating = Watch("locating")
# The backward pass of `value_and_step`, the places of the leaves that it differentiates by, and why
# it steps none of them early.
planning = Watch("planning")
# While this is True, `update` leaves 16-bit weights to its caller. jit's cache knows of it.
deferred = jax.make_user_context(default_value=False)
# Those updates are then named this and their `rounding`, which shows in a trace.
TAG = "adam_jax rounding: "
