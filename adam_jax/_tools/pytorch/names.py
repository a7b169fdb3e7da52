"""Which PyTorch parameter is which leaf, and with its axes in which order."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from adam_jax._base.names import leaves, normal, some
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained
from adam_jax._tools.pytorch.layout import Layout, Piece

Names = Mapping[str, str | Sequence[str] | None] | Sequence[str]
Transposed = Mapping[str, Sequence[int]] | Collection[str]

SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}
# No other optimizer of PyTorch has both of these in its groups.
_ADAM_HAS = ("betas", "amsgrad")


@dataclass(frozen=True)
class Entry:
    name: str
    index: int | str  # its key in the state_dict
    group: int
    pieces: tuple[Piece, ...]
    axes: Sequence[int] | bool  # True reverses them
    saved: Mapping[str, Any]  # its state, which is empty until it has had a gradient
    weight: Any  # None unless we have the optimizer itself

    def read(self, key: str) -> Any:
        if key not in self.saved:
            raise ValueError(
                f"The state_dict has no {key} for {self.name} (parameter {self.index}). Pass the "
                "whole state_dict of an Adam or AdamW."
            )
        return self.saved[key]

    @property
    def steps(self) -> int:
        return int(float(self.read("step"))) if self.saved else 0

    @property
    def is_frozen(self) -> bool:
        return not getattr(self.weight, "requires_grad", True)

    def layout(self, key: str, x: Any) -> Layout:
        order = list(range(len(shape := tuple(np.shape(x)))))
        axes = order[:: -1 if self.axes else 1] if isinstance(self.axes, bool) else self.axes
        if sorted(axes) != order:
            raise ValueError(
                f"transposed gives {self.name} the axes {axes}. Pass an order of 0 to "
                f"{len(shape) - 1}."
            )
        if (layout := Layout.fitting(shape, axes, self.pieces)) is None:
            back, needs = np.argsort(axes).tolist(), []
            for piece in self.pieces:
                theirs = tuple(piece.shape[i] for i in back if len(back) == len(piece.shape))
                needs.append(f"{piece} needs {theirs or piece.shape}")
            raise ValueError(
                f"{key} of {self.name} (parameter {self.index}) has shape {shape}, but "
                f"{some(needs)}. Check transposed, and the order of names."
            )
        return layout

    def load(self, key: str, piece: Piece) -> np.ndarray:
        parts = self.layout(key, self.read(key)).cut(_array(self.read(key)))
        return parts[self.pieces.index(piece)].reshape(piece.shape)

    @property
    def model(self) -> Any:
        """A tensor that is laid out like the PyTorch parameter, or None."""
        return self.saved.get("exp_avg") if self.weight is None else self.weight

    def dump(self, pieces: list[Any]) -> np.ndarray:
        wide = [np.asarray(x, np.float64 if x.dtype == np.float64 else np.float32) for x in pieces]
        array = self.layout("exp_avg", self.model).joined(wide)
        # The fused step takes the moments to lie in memory as the weight does: channels_last, say.
        strides = self.model.stride() if hasattr(self.model, "stride") else (0,) * array.ndim
        order = np.argsort(np.negative(strides), stable=True)
        return array.transpose(order.tolist()).copy().transpose(np.argsort(order).tolist())


def _array(x: Any) -> np.ndarray:
    # NumPy cannot take a tensor that is on a GPU or in bfloat16.
    return np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x)


def refuse(found: Collection[Any], message: str) -> None:
    if found:
        raise ValueError(message.format(some(found)))


def _repeated(items: Iterable[str]) -> list[str]:
    return [item for item, n in Counter(items).items() if n > 1]


def _state_dict(source: Any) -> Mapping[str, Any]:
    state_dict = source.state_dict() if hasattr(source, "param_groups") else source
    if not isinstance(state_dict, Mapping):
        found = f"is a {type(source).__name__}"
    elif "state" not in state_dict or not state_dict.get("param_groups"):
        found = f"has {some(state_dict)}"
    elif other := [g for g in state_dict["param_groups"] if any(k not in g for k in _ADAM_HAS)]:
        found = f"has {some(other[0])}"
    else:
        return state_dict
    raise ValueError(
        f"This is no state_dict of Adam or AdamW: it {found}. Pass one of those optimizers, or "
        "its state_dict()."
    )


def _held(groups: list[Any], names: Mapping[str, Any]) -> list[str]:
    """Returns the name of each parameter that the optimizer holds, in its order."""
    ids = [index for group in groups for index in group["params"]]
    # get_optimizer_state_dict has names for ids. They lack the prefixes of DDP and torch.compile.
    spellings = ids, [name for group in groups for name in group.get("param_names", ())]
    if own := [x for x in spellings if x and all(isinstance(name, str) for name in x)]:
        held = next((x for x in own if set(x) <= names.keys()), own[0])
        refuse([n for n in held if n not in names], "names lacks the optimizer's {}. Add each.")
        refuse(_repeated(held), "The optimizer calls two parameters {}. Correct its param_names.")
        return held
    for held in list(names), [name for name, path in names.items() if path is not None]:
        if len(held) == len(ids):
            return held
    surplus = list(names)[len(ids) :] or [f"parameter {i}" for i in ids[len(names) :]]
    raise ValueError(
        f"names has {len(names)} entries for {len(ids)} parameters, which leaves {some(surplus)}. "
        "Give each parameter that the optimizer holds one name, in the optimizer's order."
    )


def _check_weights(entries: list[Entry], weights: dict[str, Any], every: list[Piece]) -> None:
    """Refuses a pairing if the weights themselves fit another: shapes cannot show that."""

    @functools.cache
    def corner(piece: Piece) -> np.ndarray:
        layer = () if piece.layer is None else (piece.layer,)
        return _array(weights[piece.path][*layer, *[slice(4)] * len(piece.shape)]).astype(float)

    def fits(sample: np.ndarray, piece: Piece) -> bool:
        # One side may have been rounded to 16 bits.
        return np.allclose(sample, corner(piece), rtol=2.0**-7, atol=2.0**-24)

    def check(entry: Entry, number: int, piece: Piece) -> None:
        @functools.cache
        def sample(layout: Layout, shape: tuple[int, ...]) -> np.ndarray:
            return _array(entry.weight[layout.corner(number, shape)])

        given = entry.layout("The weight", entry.weight)
        # Zeros and ones would fit by chance.
        if np.unique(own := sample(given, piece.shape)).size < 2 or fits(own, piece):
            return
        alike = [x for x in every if np.prod(x.shape) == np.prod(piece.shape)]
        for other, axes in itertools.product(alike, itertools.permutations(given.axes)):
            pieces = [other if x is piece else x for x in entry.pieces]
            layout = Layout.fitting(tuple(entry.weight.shape), axes, pieces)
            if layout and fits(sample(layout, other.shape), other):
                raise ValueError(
                    f"The weights of parameter {entry.index} are those of {other} with the axes "
                    f"{axes}, but it is paired as {entry.name} with {piece} and the axes "
                    f"{given.axes}. Check transposed, and the order of names."
                )

    for entry in entries:
        for number, piece in enumerate(entry.pieces):
            if np.prod(piece.shape) > 1:
                check(entry, number, piece)


def _pieces(names: Mapping[str, Any], weights: dict[str, Any]) -> dict[str, tuple[Piece, ...]]:
    """Returns where each parameter goes. Together they have to cover each float leaf once."""

    def piece(text: str) -> Piece:
        path, layer = re.fullmatch(r"(.*?)(?:\[(\d+)\])?", normal(text), re.S).groups()  # type: ignore[union-attr]
        shape = jnp.shape(weights.get(path, 0))
        return Piece(path, None, shape) if layer is None else Piece(path, int(layer), shape[1:])

    found = {
        name: tuple(map(piece, [given] if isinstance(given, str) else given))
        for name, given in names.items()
        if given is not None
    }
    every = [x for pieces in found.values() for x in pieces]
    refuse(_repeated(map(str, every)), "names leads to {} twice. Keep one entry.")
    stacked = {x.path for x in every if x.layer is not None}
    wanted = [
        f"{path}[{i}]" if path in stacked else path
        for path, x in weights.items()
        for i in range((*jnp.shape(x), 0)[0] if path in stacked else 1)
    ]
    named = dict.fromkeys(map(str, every))
    unnamed = [path for path in wanted if path not in named]
    hint = f"Leaves that have no name yet: {some(unnamed) or 'none'}."
    if absent := sorted(named.keys() - set(wanted)):
        raise ValueError(f"params has no float leaf {some(absent)}. Correct names. {hint}")
    refuse(unnamed, "names has no entry for {}. Add one, or leave the leaf out of params.")
    return found


def pair_up(
    source: Any, params: Tree, names: Names, transposed: Transposed
) -> tuple[list[Any], list[Entry], list[Piece]]:
    """Returns the groups, an entry for each parameter that they hold, and the other pieces."""
    names = names if isinstance(names, Mapping) else {name: name for name in names}
    transposed = [transposed] if isinstance(transposed, str) else transposed
    floats = {name: x for name, x in leaves(params).items() if is_trained(x)}
    pieces = _pieces(names, floats)
    refuse([n for n in transposed if n not in names], "transposed has {}, and names does not.")
    refuse(
        [path for path, x in floats.items() if jnp.iscomplexobj(x)],
        "{} is complex. PyTorch keeps two second moments for it, so split it into two real leaves.",
    )
    state_dict = _state_dict(source)
    groups, saved = state_dict["param_groups"], state_dict["state"]
    members = [(index, i) for i, group in enumerate(groups) for index in group["params"]]
    unknown = set(saved) - {index for index, _ in members}
    refuse(unknown, "The state_dict has state for {}, which no group lists. Remove it.")
    weights = [x for group in getattr(source, "param_groups", ()) for x in group["params"]]
    entries = []
    for (index, group), name, weight in itertools.zip_longest(
        members, _held(groups, names), weights
    ):
        if name not in pieces:
            continue
        axes = (
            transposed.get(name, False) if isinstance(transposed, Mapping) else name in transposed
        )
        entry = Entry(name, index, group, pieces[name], axes, saved.get(index, {}), weight)
        if entry.model is not None:
            entry.layout("exp_avg" if weight is None else "The weight", entry.model)
        entries.append(entry)
    if not entries:
        raise ValueError("params has no float leaf to convert. Pass the model's weights.")
    every = [piece for own in pieces.values() for piece in own]
    if weights:
        _check_weights(entries, floats, every)
    held = {piece for entry in entries for piece in entry.pieces}
    return groups, entries, [piece for piece in every if piece not in held]
