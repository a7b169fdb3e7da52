"""Finding the old moments for each new set, wherever a partition or a mask has put them."""

from typing import Any

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import ScheduledState, is_moments
from adam_jax._numerics.arrays import is_gap
from adam_jax._tools.convert import moments, parts
from adam_jax._tools.convert.correction import Change
from adam_jax._tools.convert.edits import Edits, Source
from adam_jax._tools.convert.moments import Kept, count_of
from adam_jax._tools.convert.parts import SAME, Part, known

Rates = dict[str, dict[str | None, Any]]  # each old rate by leaf, and under None for all others


def weights(part: Part) -> frozenset[str]:
    return frozenset(name for name, x in moments.paths(part) if not is_gap(x))


class Pairing:
    def __init__(
        self, olds: list[Part], optimizers: list[Part], params: Tree, edits: Edits, rates: Rates
    ) -> None:
        self.olds, self.optimizers, self.params = olds, optimizers, params
        self.edits, self.rates = edits, rates
        self.done: list[Part] = []  # the new parts so far
        self._taken: set[tuple[tuple, str]] = set()  # an old part and a new leaf

    def optimizer(self, new: Part) -> Optimizer | None:
        return next((x.own for x in self.optimizers if x.holds(new)), None)

    def given(self, name: str | None) -> dict[str, Any]:
        found = {rate: x.get(name, x.get(None)) for rate, x in self.rates.items()}
        return {rate: x for rate, x in found.items() if x is not None}

    def change(self, old: Part, new: Part, given: dict, owner: int, count: Any) -> Change:
        injections = parts.injected(self.olds, old), parts.injected(self.done, new)
        return Change(given, *injections, self.optimizer(new), owner, count)

    def _plan(self, old: Part, shapes: dict[str, tuple[int, ...]]) -> dict[str, Source]:
        kept = moments.inventory(old)
        every = {name: kept[name].shape if name in kept else None for name, _ in moments.paths(old)}
        return self.edits.plan(every, shapes)

    def is_left_out(self, old: Part) -> bool:
        """Whether the leaves of moments that nothing took are all masked out or dropped."""
        self._plan(old, {})
        return not weights(old) & {name for _, name in self._taken}

    def kept_for(self, new: Part, twin: Part | None) -> dict[str, Kept]:
        """Returns the old leaves that ``new`` is made from."""
        wanted = {name: x.shape for name, x in moments.inventory(new).items()}
        olds, kept = [x for x in self.olds if is_moments(x.core)], dict[str, Kept]()
        # Of two optimizers for the same weights, only their order tells which is which.
        olds = [x for x in olds if not twin or x is twin or not weights(x) & weights(twin)]
        if wanted and not olds:
            raise ValueError(f"state holds no moments for tx's {new.name}. {SAME}")
        for old in olds:
            sources, held = self._plan(old, wanted), moments.inventory(old)
            found = {name: held[name] for source in sources.values() for name in source.olds}
            pairs = {(old.path, name) for name in sources}
            if found.keys() & kept.keys() or pairs & self._taken:
                raise ValueError(f"Cannot tell which moments belong in tx's {new.name}. {SAME}")
            kept, self._taken = kept | found, self._taken | pairs
        return kept

    def filled(self, new: Part, kept: dict[str, Kept], first: Part | None, count: Any) -> Any:
        """Returns ``new`` with these moments. Its shared numbers go on from the part ``first``."""
        optimizer, changes = self.optimizer(new), dict[Any, Change]()
        owners = names.leaves(optimizer and optimizer.form.owners(self.params))

        def change(old_name: str, name: str) -> Change:
            old = kept[old_name].part if old_name in kept else new
            given, owner = self.given(old_name), owners.get(name, 0)
            key = old.path, owner, *((rate, id(x)) for rate, x in given.items())
            return changes.setdefault(key, self.change(old, new, given, owner, count))

        products = dict(new.log_products)
        source = first or next((x for x in self.olds if is_moments(x.core)), None)
        if products and source:
            base = self.change(source, new, self.given(next(iter(kept), None)), 0, count)
            products = base.carry(count, source.log_products)[0]
        shapes = ({name: x.shape for name, x in y.items()} for y in (kept, moments.inventory(new)))
        sources = self.edits.plan(next(shapes), next(shapes))
        filling = moments.Filling(new, kept, sources, change, count, products, first)
        core = filling.state(frees=optimizer is not None)
        links = (x.own for x in self.optimizers if not x.own.rule.slots)
        if filling.clocks and any(link.recipe.corrected for link in links):
            raise ValueError(
                "Some leaves have taken fewer steps than the rest, and scale_by_bias_correction "
                "keeps one count. Use scale_by_adam, which corrects each leaf by its own."
            )
        return ScheduledState(core, products) if products else core


def oldest_first(kept: dict[str, Kept]) -> list[Part]:
    olds = list({x.part.path: x.part for x in kept.values()}.values())
    if len(olds) > 1 and all(count_of(x.core) is not None for x in olds):
        olds.sort(key=lambda x: -known(count_of(x.core), "the counts"))
    return olds
