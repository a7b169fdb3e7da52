"""Moving a run to another storage, other schedules, groups or wrappers, or a changed model."""

from collections.abc import Iterable, Mapping
from typing import Any

import optax
from jax.typing import ArrayLike

from adam_jax._base import hyper, masks, names
from adam_jax._base.hyper import Hyper
from adam_jax._base.types import Number, Tree
from adam_jax._engine.watch import locating
from adam_jax._tools.convert import moments, parts
from adam_jax._tools.convert.edits import Edits
from adam_jax._tools.convert.links import Conversion
from adam_jax._tools.convert.pairing import Pairing, Rates
from adam_jax._tools.convert.parts import Part
from adam_jax._tools.neighbours import optax_state


def convert_state(
    state: Tree,
    tx: optax.GradientTransformation,
    params: Tree,
    *,
    moved: Mapping[str, str] | None = None,
    rows: Mapping[str, ArrayLike] | None = None,
    reset: str | Iterable[str] = (),
    dropped: str | Iterable[str] = (),
    count: int | None = None,
    **old_rates: Number | Mapping[str, Number] | None,
) -> Any:
    """Returns ``state`` as ``tx`` keeps it for ``params``, sharing no memory with it.

    ``state`` comes from the same kind of optimizer, ours or Optax's, with any storage, rounding,
    schedules, groups, chain and wrappers. A new schedule carries on from the step count, and any
    other new part starts as from ``init``. A new leaf or row gets a count of its own, and so steps
    as a fresh optimizer would. Counters, residuals, injected values and an average of the weights
    are dropped if ``tx`` keeps none, and so are the moments of a weight that it freezes or masks
    out. To lose anything else is an error. An array that keeps its shape is sharded as it was.

    Args:
        moved: From old parts of paths to new ones, as in ``{"dec": "decoder"}``. A ``*`` stands for
            a layer's number: ``{"h/*": "blocks"}`` stacks, and ``{"blocks": "h/*"}`` unstacks.
        rows: From patterns, as in `mask`, to the old index of each of a leaf's rows. One that is
            negative or past the end is a new row. They apply to the axis whose size has changed.
        reset: Patterns for the leaves that start anew.
        dropped: Patterns for old leaves that may be lost. Those that ``params`` has are kept.
        count: The steps taken so far, for a state that does not count them, as RMSProp's.
        old_rates: ``old_b1``, ``old_b2`` and so on: the number or schedule that a rate has been,
            if ``tx`` has another. The bias correction needs it, and the state does not hold it.
            Where groups had their own, pass a dict from patterns to those.

    >>> state = optax.adamw(1e-3).init({"embed": jnp.ones((3, 2)), "old": jnp.ones(2)})
    >>> tx, params = adam_jax.adamw(storage="packed"), {"wte": jnp.ones((5, 2))}
    >>> edits = dict(moved={"embed": "wte"}, rows={"wte": range(5)}, dropped="old")
    >>> adam_jax.moments(adam_jax.convert_state(state, tx, params, **edits))[0]["wte"].shape
    (5, 2)
    """
    with locating():
        optimizers = parts.optimizers(tx.init(params))
    declared = {x.name for part in optimizers for x in part.own.rule.hypers if x.is_rate}
    if unknown := sorted(old_rates.keys() - {f"old_{name}" for name in ("b1", "b2", *declared)}):
        raise TypeError(
            f"convert_state takes no {unknown[0]}. Pass old_ and the name of a rate of tx."
        )
    count = hyper.count("count", count) if count else count
    olds, news = parts.parts(optax_state(state)), parts.parts(fresh := tx.init(params))
    paths = [name for x in (names.listed(params), *map(moments.paths, news)) for name, _ in x]
    edits = Edits(paths, moved, rows, reset, dropped)
    pairing = Pairing(olds, optimizers, params, edits, _by_leaf(old_rates, olds))
    conversion = Conversion(news, pairing, count)
    new = parts.map_parts(conversion.convert, fresh)
    conversion.check_nothing_is_lost()
    edits.check_all_matched()
    return new


def _by_leaf(old_rates: dict[str, Any], olds: list[Part]) -> Rates:
    paths = dict(x for part in olds for x in moments.paths(part))
    found: Rates = {}
    for argument, given in old_rates.items():
        check, rate = Hyper.rate(argument).check, argument.removeprefix("old_")
        if isinstance(given, Mapping):
            found[rate] = {}
            for pattern in masks.patterns(argument, list(given)):
                matches = masks.matching(f"A key of {argument}", [pattern], paths)
                found[rate] = dict.fromkeys(matches, check(given[pattern])) | found[rate]
        elif given is not None:
            found[rate] = {None: check(given)}
    return found
