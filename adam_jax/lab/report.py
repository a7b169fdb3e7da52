"""What `diagnose` found, and how it reads."""

import dataclasses
import html
import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from adam_jax.lab import theory
from adam_jax.lab.theory import ENOUGH

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_B2 = (0.5, 0.9, 0.95, 0.99, 0.999, 0.9999)
_CAVEAT = (
    "This is a local measurement, at these weights and for small steps. It is not a proof of "
    "convergence: repeat it later in training."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `diagnose`. Print it, show it in a notebook, or `plot` it.

    Attributes:
        min_b2: Adam descends at this b1 for every b2 above this; 0 if it always does.
        min_b2_interval: The 95% interval of `min_b2`, of no width in cyclic order.
        ideal_descent: The limit of `descent` as b2 nears 1.
        b2_grid: The values of b2 that were measured, ascending; `b2` is one of them.
        shares: The share of the ideal descent that is kept at each; negative is uphill.
        share_errors: Half the width of each share's 95% interval.
    """

    b1: float
    b2: float
    n: int
    order: str
    min_b2: float
    min_b2_interval: tuple[float, float]
    ideal_descent: float
    b2_grid: np.ndarray
    shares: np.ndarray
    share_errors: np.ndarray

    @property
    def share(self) -> float:
        """The share of the ideal descent that is kept at `b2`."""
        return float(self.shares[self.b2_grid == self.b2][0])

    @property
    def share_error(self) -> float:
        """Half the width of the 95% interval of `share`."""
        return float(self.share_errors[self.b2_grid == self.b2][0])

    @property
    def descent(self) -> float:
        """The fall in the mean loss over one epoch, per unit of learning rate."""
        return self.share * self.ideal_descent

    @property
    def descends(self) -> bool:
        """Whether the net move goes downhill. Rely on it only if the steps are `bounded`."""
        return self.share > 0

    @property
    def max_step(self) -> float:
        """The largest possible step of one weight, in units of the learning rate."""
        return theory.max_step(self.b1, self.b2)

    @property
    def bounded(self) -> bool:
        """Whether ``b1 < sqrt(b2)``, or there is no momentum."""
        return math.isfinite(self.max_step)

    @property
    def paper_b2(self) -> float:
        """``1 - n^-3``: the order of Zhang et al.'s threshold, whose constant is unknown."""
        return 1 - self.n**-3.0

    @property
    def suggested_b2(self) -> float | None:
        """The least measured value, from `b2` up, from which on 90% of the ideal is surely kept.

        So it is `b2` itself if that is enough. A new value is also at least b1, which keeps it
        clear of the unbounded steps. None if no measured value will do.
        """
        enough = self.shares - self.share_errors >= ENOUGH
        from_here_on = np.logical_and.accumulate(enough[::-1])[::-1]
        higher = (self.b2_grid > self.b2) & (self.b2_grid >= self.b1)
        allowed = higher | ((self.b2_grid == self.b2) & self.bounded)
        return next(map(float, self.b2_grid[from_here_on & allowed]), None)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the share of the ideal descent against b2. Needs the `plot` extra."""
        from adam_jax.lab import plot

        return plot.shares(self, ax)

    def __repr__(self) -> str:
        rows = [
            textwrap.fill(text, 88, initial_indent=f"  {name:<18}", subsequent_indent=" " * 20)
            for name, text in self._rows()
        ]
        return "\n".join([textwrap.fill(self._verdict(), 88), *rows, textwrap.fill(_CAVEAT, 88)])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{html.escape(name)}</th>'
            f'<td style="text-align:left">{html.escape(text)}</td></tr>'
            for name, text in self._rows()
        )
        return f"<p><b>{html.escape(self._verdict())}</b></p><table>{rows}</table><p>{_CAVEAT}</p>"

    def _verdict(self) -> str:
        setting = f"b1 = {self.b1:.10g}, b2 = {self.b2:.10g} ({self.n} batches, {self.order})"
        if not self.bounded:
            return f"Adam's steps are unbounded at {setting}: do not rely on its measured descent."
        if abs(self.share) < self.share_error:
            return f"Too close to call at {setting}: measure more epochs."
        return f"Adam {'descends' if self.descends else 'does not descend'} here at {setting}."

    def _rows(self) -> list[tuple[str, str]]:
        rows = [
            ("smallest b2", self._boundary()),
            ("suggested b2", self._suggestion()),
            ("b1 < sqrt(b2)", "yes" if self.b1**2 < self.b2 else "no"),
            ("largest step", f"{self.max_step:.3g} x lr" if self.bounded else "unbounded"),
            ("1 - n^-3", f"1 - {self.n**-3.0:.2g} (the paper's threshold, as an order only)"),
        ]
        name = "descent kept"
        for b2, share, error in zip(self.b2_grid, self.shares, self.share_errors, strict=True):
            if b2 in (*_SHOWN_B2, self.b2, self.suggested_b2):
                text = f"{share:.0%}" + (f" ± {error:.0%}" if self.order != "cyclic" else "")
                if math.isinf(theory.max_step(self.b1, b2)):
                    text = "unbounded steps"
                rows.append((name, f"b2 = {b2:.10g}: {text}{' (yours)' if b2 == self.b2 else ''}"))
                name = ""
        return rows

    def _boundary(self) -> str:
        low, high = self.min_b2_interval
        text = _decay(self.min_b2) if self.min_b2 else "0 (it descends at every b2 measured)"
        if low < high:
            text += f", 95% interval {_decay(low)} to {_decay(high)}"
        if self.min_b2 < self.b1**2:
            text += f"; but steps are unbounded up to b1^2 = {self.b1**2:.6g}"
        return text

    def _suggestion(self) -> str:
        if self.suggested_b2 is None:
            return f"none: no measured b2 surely keeps {ENOUGH:.0%} of the ideal descent"
        advice = "keep yours: it" if self.suggested_b2 == self.b2 else "raise yours: this"
        return (
            f"{self.suggested_b2:.10g} ({advice} keeps at least {ENOUGH:.0%} of the ideal descent)"
        )


def _decay(b: float) -> str:
    """With three significant digits of 1 - b."""
    return f"{b:.{2 - math.floor(math.log10(max(1 - b, 1e-12)))}f}" if b else "0"
