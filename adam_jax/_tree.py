"""The only walk over the weights' tree: it pairs up, checks and sorts the leaves."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax import _cpu, _packed_rows, _rows, _validate
from adam_jax._leaf import Arrays, Program, compute_dtype, is_random
from adam_jax._rounding import is_narrow
from adam_jax._rows import Rows
from adam_jax._state import is_trained, reshard, zero_update


def _paths(tree: Any) -> list[str]:
    numbered = tree.unflatten(range(tree.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]


def _name(tree: Any, place: int) -> str:
    return f"leaf {path}" if (path := _paths(tree)[place]) else "the only leaf"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the trained leaves stand. It is static, so the checks run only while tracing."""

    tree: Any
    places: tuple[int, ...]  # among the gradient's leaves
    ids: tuple[int, ...]  # among the state's leaves
    size: int  # the number of the state's leaves
    decays: tuple[bool, ...]

    def name(self, place: int) -> str:
        return _name(self.tree, place)


class Walk:
    """The gradient's leaves, beside the matching parts of the weights and the state."""

    def __init__(self, grads: Any, trees: dict[str, Any], program: Program, mask: Any) -> None:
        self.tree: Any
        self.program, stored = program, program.stored
        self.grads, self.tree = jax.tree.flatten(grads, is_leaf=_rows.is_none_or_rows)
        self.columns = {name: self._match(name, tree) for name, tree in trees.items()}
        self.held = held = self.columns[stored[0]] if stored else self.grads
        weights = self.columns.get("param", self.grads)
        places, ids, size = [], [], 0
        for i, (g, s, p) in enumerate(zip(self.grads, held, weights, strict=True)):
            if g is None:
                size += len(jax.tree.leaves(s))
                continue
            if s is None or p is None:
                what = "weight" if p is None else f"state in {program.field(stored[0])}"
                raise ValueError(
                    f"There is a gradient for {_name(self.tree, i)}, but no {what}. "
                    "Pass the same tree to init and update."
                )
            if self._is_trained(i, g, s, p):
                places.append(i)
                ids.append(size)
            size += 1
        decays = self._decays(mask) if mask is not None else [True] * len(self.grads)
        self.layout = Layout(
            self.tree, tuple(places), tuple(ids), size, tuple(decays[i] for i in places)
        )

    def _is_trained(self, place: int, g: Any, held: Any, weight: Any) -> bool:
        if getattr(g, "dtype", None) == jax.dtypes.float0:
            return False
        if "param" in self.columns:
            return is_trained(weight)
        if not hasattr(held, "dtype") and self.program.stored:
            return True  # This is no state, which the leaf's check will say.
        if not self.program.packing:
            return is_trained(held)
        if held.dtype != jnp.uint16 and is_trained(g):
            _validate.untrained(
                lambda: self.program.field("codes") + _paths(self.tree)[place], held
            )
        return held.dtype == jnp.uint16

    def _match(self, name: str, tree: Any) -> list[Any]:
        try:
            return self.tree.flatten_up_to(tree)
        except ValueError as error:
            what = "params" if name == "param" else f"the state's {self.program.field(name)}"
            raise ValueError(
                f"The gradients and {what} are different trees. Pass the same tree to init and "
                f"update. {error}"
            ) from error

    def _decays(self, mask: Any) -> list[bool]:
        """Spreads a mask, which may be a prefix of the tree, over the leaves."""
        weights = self.tree.unflatten(self.columns.get("param", self.held))
        try:
            spread = jax.tree.map(
                lambda m, w: jax.tree.map(lambda _: bool(m), w, is_leaf=lambda x: x is None),
                mask,
                weights,
                is_leaf=lambda m: m is None,
            )
        except ValueError as error:
            raise ValueError(
                f"mask does not fit the weights. Give it their tree, with one bool a leaf. {error}"
            ) from error
        return self.tree.flatten_up_to(spread)

    def trained(self) -> dict[str, list[Any]]:
        columns = self.columns | {"grad": self.grads}
        return {name: [column[i] for i in self.layout.places] for name, column in columns.items()}

    def rebuild(self, name: str, new: list[Any]) -> Any:
        """Returns the tree ``name`` with its trained leaves replaced. "grad" gives the updates."""
        if len(new) == len(self.grads):
            return self.tree.unflatten(new)
        replaced = dict(zip(self.layout.places, new, strict=True))
        rest = self._no_update if name == "grad" else self.columns[name].__getitem__
        return self.tree.unflatten(
            replaced[i] if i in replaced else rest(i) for i in range(len(self.grads))
        )

    def _no_update(self, i: int) -> Any:
        def from_state(x: Any) -> Any:
            are_codes = self.program.packing and x.dtype == jnp.uint16
            return jnp.zeros(x.shape) if are_codes else zero_update(x)

        if self.held[i] is not None and "param" in self.columns:
            return jax.tree.map(zero_update, self.columns["param"][i])
        return jax.tree.map(from_state, self.held[i])


def _check(path: str, program: Program, arrays: Arrays) -> None:
    grad, weight = arrays["grad"], arrays.get("param")
    if isinstance(grad, Rows):
        if program.trust:
            raise TypeError(f"lamb needs the whole gradient of leaf {path}, not Rows.")
        grad = jax.ShapeDtypeStruct(arrays["param"].shape, grad.values.dtype)
    held = {program.field(role): x for role, x in arrays.items() if role not in ("grad", "param")}
    if not (hasattr(weight, "dtype") and is_narrow(arrays["param"].dtype)):
        held.pop("residual", None)
    _validate.leaf(path, grad, weight, held)


def _prepare(
    program: Program, decays: bool, counted: bool, arrays: Arrays
) -> tuple[Program, Arrays]:
    """Fits the program to one leaf, and drops the arrays that it will not read."""
    rounding, grad = program.rounding, arrays["grad"]
    if "param" not in arrays:
        rounding = "nearest"
    elif rounding == "update" or not is_narrow(arrays["param"].dtype):
        # Next to the rest of a 16-bit update, the decay of a wider weight would round away.
        cut = not program.applies and is_narrow(grad.dtype) and counted
        rounding = "update" if cut and rounding != "nearest" else "nearest"
    decays = decays and program.decays
    if (rounding, decays) != (program.rounding, program.decays):
        program = dataclasses.replace(program, rounding=rounding, decays=decays)
    arrays = dict(arrays)
    if not (program.applies or decays or program.trust or rounding != "nearest"):
        arrays.pop("param", None)
    if rounding != "compensated":
        arrays.pop("residual", None)
    if not isinstance(grad, Rows) and not is_trained(grad):
        arrays["grad"] = arrays["grad"].astype(jnp.result_type(float))
    return program, arrays


def run(
    program: Program,
    backend: str,
    layout: Layout,
    k: list[Any],
    own: Arrays,
    columns: dict[str, list[Any]],
) -> dict[str, list[Any]]:
    """Steps the trained leaves, in groups that share a program and dtypes."""
    groups: dict[Any, list[tuple[int, Arrays]]] = {}
    paths = _paths(layout.tree)
    for i, place in enumerate(layout.places):
        given = {name: column[i] for name, column in columns.items()}
        _check(paths[place], program, given)
        fitted, arrays = _prepare(program, layout.decays[i], bool(own), given)
        dtypes = tuple(
            (n, x.values.dtype if _rows.is_rows(x) else x.dtype) for n, x in arrays.items()
        )
        groups.setdefault((fitted, dtypes, _rows.is_rows(arrays["grad"])), []).append((i, arrays))

    out = {name: list(column) for name, column in columns.items() if name != program.read_only}
    for (fitted, dtypes, sparse), members in groups.items():
        ids, leaves = tuple(layout.ids[i] for i, _ in members), [x for _, x in members]
        sample = {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in dtypes}
        real = jnp.finfo(compute_dtype(sample)).dtype
        numbers = jnp.stack([jnp.asarray(x).astype(real) for x in k])
        random = is_random(fitted, sample)
        if random and not own:
            raise ValueError(
                f"Rounding {layout.name(layout.places[members[0][0]])} to 16 bits needs a step "
                "count, and this state has none. Pass it through adam_jax.convert_state."
            )
        dense = functools.partial(_run_dense, fitted, backend, numbers, ids)
        needed = own if random else {}
        if sparse and fitted.packing:
            results = _packed_rows.run(fitted.packing, dense, needed, ids, leaves)
        elif sparse:
            results = _rows.run(functools.partial(dense, needed), leaves)
        else:
            results = dense(needed, leaves)
        for (i, _), result in zip(members, results, strict=True):
            for name, x in result.items():
                out[name][i] = x
    return out


def _run_dense(
    program: Program,
    backend: str,
    k: Array,
    ids: tuple[int, ...],
    own: Arrays,
    leaves: list[Arrays],
) -> list[Arrays]:
    meshes = {jax.typeof(x).sharding.mesh for arrays in leaves for x in arrays.values()}
    backend = backend if all(mesh.size <= 1 for mesh in meshes) else "xla"
    if not any(mesh.explicit_axes for mesh in meshes):
        return _cpu.run(program, backend, k, own, ids, leaves)
    # The work is done where the moments are, and each result goes back where its input was.
    home = (*program.stored, "grad")[0]
    moved = [{name: reshard(x, arrays[home]) for name, x in arrays.items()} for arrays in leaves]
    return [
        {name: reshard(x, arrays[name]) for name, x in result.items()}
        for arrays, result in zip(
            leaves, _cpu.run(program, backend, k, own, ids, moved), strict=True
        )
    ]
