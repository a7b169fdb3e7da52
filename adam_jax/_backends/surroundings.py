"""What the program lowered so far says about an operand. It never decides a value."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

_VIEWS = {"stablehlo.transpose", "stablehlo.reshape", "stablehlo.convert"}
_PRODUCTS = {"stablehlo.dot_general", "stablehlo.convolution"}
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}


def _is_main(op: Any) -> bool:
    return "sym_name" in op.attributes and op.attributes["sym_name"].value == "main"


def typeof(product: Any) -> Any:
    dtype = _DTYPES[str(product.type.element_type)]
    return jax.typeof(jax.ShapeDtypeStruct(product.type.shape, dtype))


def is_given(value: Any) -> bool:
    """Whether this is an argument of the function or the loop around it."""
    return isinstance(value, ir.BlockArgument)


def is_kept_by_caller(value: Any) -> bool:
    """Whether this is an argument that was not donated. XLA would copy it to work in place."""
    if not is_given(value) or not _is_main(value.owner.owner):
        return False
    given = _attributes(value)
    return "tf.aliasing_output" not in given and "jax.buffer_donor" not in given


class Spread(NamedTuple):
    mesh: jax.sharding.AbstractMesh
    spec: tuple[tuple[str, ...] | None, ...]  # the mesh's axes for each of the array's

    def of(self, shape: tuple[int, ...], whole: tuple[int, ...]) -> jax.P:
        """Returns how an array lies that broadcasts against this one, whose shape is ``whole``."""
        axes = zip(self.spec, shape, whole, strict=True)
        return jax.P(*(names if size == full else None for names, size, full in axes))


def _attributes(argument: Any) -> Any:
    attributes = argument.owner.owner.attributes
    return attributes["arg_attrs"][argument.arg_number] if "arg_attrs" in attributes else ()


def _sharding(value: Any) -> Any:
    if is_given(value):
        return next((x.attr for x in _attributes(value) if x.name == "sdy.sharding"), None)
    op = value.owner.operation
    return op.attributes["sharding"] if op.name == "sdy.sharding_constraint" else None


def spreads(module: Any, leaves: Iterable[Sequence[Any]]) -> list[Spread | None]:
    """Returns how each leaf lies on its mesh, if all that the program says of its arrays agrees.

    Inside a loop or an inner ``jit``, an array is taken to lie like all others of its type.
    """
    values = list(next(filter(_is_main, module.body.operations)).arguments)

    def note(op: Any) -> Any:
        values.extend(op.results if op.name == "sdy.sharding_constraint" else ())
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    alike: dict[Any, set[Any]] = {}
    for value in values:
        alike.setdefault(value.type, set()).add(_sharding(value))

    def find(arrays: Sequence[Any]) -> Spread | None:
        said = {_sharding(x) for x in arrays} - {None}
        said = said or {x for value in arrays for x in alike.get(value.type, ())} - {None}
        return _spread(*said) if len(said) == 1 else None

    return list(map(find, leaves))


def _spread(attribute: Any) -> Spread | None:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = sdy.MeshAttr(sharding.mesh_or_ref)
    sizes = {x.name: x.size for x in map(sdy.MeshAxisAttr, mesh.axes)}
    spec = tuple(
        tuple(sdy.AxisRefAttr(x).name for x in sdy.DimensionShardingAttr(dimension).axes) or None
        for dimension in sharding.dimension_shardings
    )
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    named = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds)
    return Spread(named, spec) if sizes and not mesh.device_ids else None


def is_outermost() -> bool:
    """Whether the code being lowered is outside every loop, branch and inner ``jit``."""
    return _is_main(ir.InsertionPoint.current.block.owner)


def last_product(weight: Any) -> Any:
    """Returns the latest matrix product here that reads this weight, or None.

    The backward pass reads a weight to get its layer's input gradient, and nothing orders that
    read before the weight's step. XLA then copies the weight, unless the step waits for the read.
    """
    block, last = ir.InsertionPoint.current.block, None
    pending = [] if weight is None else [weight]
    while pending:
        for use in pending.pop().uses:
            op = use.owner.operation
            if op.name in _VIEWS:
                pending.append(op.result)
            elif op.name in _PRODUCTS and op.block == block:
                last = op if last is None or last.is_before_in_block(op) else last
    if last is None or 0 in last.result.type.shape:
        return None
    return last.result if str(last.result.type.element_type) in _DTYPES else None
