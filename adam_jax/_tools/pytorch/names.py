"""Which PyTorch parameter is which leaf, and with its axes in which order."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained
from adam_jax._tools.masks import normal, path_name, some

Names = Mapping[str, str | None] | Sequence[str]
Transposed = Mapping[str, Sequence[int]] | Collection[str]

SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}
# No other optimizer of PyTorch has both of these in its groups.
_ADAM_HAS = ("betas", "amsgrad")


@dataclass(frozen=True)
class Entry:
    name: str
    index: int | str  # its key in the state_dict
    group: int
    path: str
    shape: tuple[int, ...]  # here
    axes: tuple[int, ...]
    saved: Mapping[str, Any]  # its state, which is empty until it has had a gradient
    weight: Any  # None unless we have the optimizer itself

    def read(self, key: str) -> Any:
        if key not in self.saved:
            raise ValueError(
                f"The state_dict has no {key} for {self.name} (parameter {self.index}). Pass the "
                "whole state_dict of an Adam or AdamW."
            )
        return self.saved[key]

    def check_shape(self, key: str, x: Any) -> None:
        expected = tuple(self.shape[i] for i in np.argsort(self.axes).tolist())
        if (shape := tuple(np.shape(x))) != expected:
            raise ValueError(
                f"{key} of {self.name} (parameter {self.index}) has shape {shape}, but "
                f"{self.path} needs {expected}. Check transposed, and the order of names."
            )

    def load(self, key: str) -> np.ndarray:
        self.check_shape(key, self.read(key))
        return _array(self.read(key)).transpose(self.axes)

    @property
    def model(self) -> Any:
        """A tensor that is laid out like the PyTorch parameter, or None."""
        return self.saved.get("exp_avg") if self.weight is None else self.weight

    def dump(self, x: Any) -> np.ndarray:
        array = np.asarray(x, np.float64 if x.dtype == np.float64 else np.float32)
        array = array.transpose(np.argsort(self.axes).tolist())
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


def _held(groups: list[Any], names: Mapping[str, str | None]) -> list[str]:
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


def _check_weights(entries: list[Entry], leaves: dict[str, Any]) -> None:
    """Refuses a pairing if the weights themselves fit another: shapes cannot show that."""

    def corner(x: Any) -> np.ndarray:
        return _array(x[(slice(4),) * np.ndim(x)]).astype(float)

    def fits(weight: np.ndarray, axes: Sequence[int], leaf: Any) -> bool:
        # One side may have been rounded to 16 bits.
        return np.allclose(weight.transpose(axes), corner(leaf), rtol=2.0**-7, atol=2.0**-24)

    for entry in entries:
        weight = corner(entry.weight)
        # Zeros and ones would fit by chance.
        if np.unique(weight).size < 2 or fits(weight, entry.axes, leaves[entry.path]):
            continue
        for path in leaves:
            for axes in itertools.permutations(entry.axes):
                shape = tuple(entry.weight.shape[i] for i in axes)
                if shape == jnp.shape(leaves[path]) and fits(weight, axes, leaves[path]):
                    raise ValueError(
                        f"The weights of parameter {entry.index} are those of {path} with the axes "
                        f"{axes}, but it is paired as {entry.name} with {entry.path} and the axes "
                        f"{entry.axes}. Check transposed, and the order of names."
                    )


def pair_up(
    source: Any, params: Tree, names: Names, transposed: Transposed
) -> tuple[list[Any], list[Entry], list[str]]:
    """Returns the groups, an entry for each float leaf that they hold, and the other paths."""
    names = names if isinstance(names, Mapping) else {name: name for name in names}
    transposed = [transposed] if isinstance(transposed, str) else transposed
    leaves = {path_name(p): x for p, x in jax.tree.leaves_with_path(params) if is_trained(x)}
    paths = {name: normal(path) for name, path in names.items() if path is not None}
    refuse(_repeated(paths.values()), "names leads to {} twice. Keep one entry.")
    unnamed = [path for path in leaves if path not in paths.values()]
    hint = f"Leaves that have no name yet: {some(unnamed) or 'none'}."
    if absent := [path for path in paths.values() if path not in leaves]:
        raise ValueError(f"params has no float leaf {some(absent)}. Correct names. {hint}")
    refuse(unnamed, "names has no entry for {}. Add one, or leave the leaf out of params.")
    refuse([n for n in transposed if n not in names], "transposed has {}, and names does not.")
    refuse(
        [path for path, x in leaves.items() if jnp.iscomplexobj(x)],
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
        if name not in paths:
            continue
        shape = jnp.shape(leaves[paths[name]])
        axes = tuple(range(len(shape)))
        if name in transposed:
            axes = tuple(transposed[name]) if isinstance(transposed, Mapping) else axes[::-1]
        if sorted(axes) != list(range(len(shape))):
            raise ValueError(
                f"transposed gives {name} the axes {axes}. Pass an order of 0 to {len(shape) - 1}."
            )
        entry = Entry(name, index, group, paths[name], shape, axes, saved.get(index, {}), weight)
        if entry.model is not None:
            entry.check_shape("exp_avg" if weight is None else "The weight", entry.model)
        entries.append(entry)
    if not entries:
        raise ValueError("params has no float leaf to convert. Pass the model's weights.")
    if weights:
        _check_weights(entries, leaves)
    held = {entry.path for entry in entries}
    return groups, entries, [path for path in leaves if path not in held]
