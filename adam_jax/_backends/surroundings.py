"""What the program lowered so far says about an operand. It decides speed, never results."""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_VIEWS = {"stablehlo.transpose", "stablehlo.reshape", "stablehlo.convert"}
_PRODUCTS = {"stablehlo.dot_general", "stablehlo.convolution"}


def _is_main(op: Any) -> bool:
    return "sym_name" in op.attributes and op.attributes["sym_name"].value == "main"


def is_kept_by_caller(value: Any) -> bool:
    """Whether this is an argument that was not donated. XLA would copy it to work in place."""
    if not isinstance(value, ir.BlockArgument) or not _is_main(value.owner.owner):
        return False
    attributes: Any = value.owner.owner.attributes
    given = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else ()
    return "tf.aliasing_output" not in given and "jax.buffer_donor" not in given


def is_outermost() -> bool:
    """Whether the code being lowered is outside every loop, branch and inner ``jit``."""
    return _is_main(ir.InsertionPoint.current.block.owner)


def last_product(weight: Any) -> Any:
    """Returns an element of the latest matrix product here that reads this weight, or None.

    The backward pass reads a weight to get its layer's input gradient, and nothing orders that
    read before the weight's step. XLA then copies the weight, unless the step waits for the read.
    """
    block, last, pending = ir.InsertionPoint.current.block, None, [weight]
    while pending:
        for use in pending.pop().uses:
            op = use.owner.operation
            if op.name in _VIEWS:
                pending.append(op.result)
            elif op.name in _PRODUCTS and op.block == block:
                last = op if last is None or last.is_before_in_block(op) else last
    if last is None or 0 in (shape := last.result.type.shape):
        return None
    # Just one element: as an operand, the whole array would have its layout forced.
    zeros, ones = (ir.DenseI64ArrayAttr.get([n] * len(shape)) for n in (0, 1))
    return stablehlo.slice(last.result, zeros, ones, ones)
