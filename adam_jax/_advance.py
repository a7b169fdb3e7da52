"""The compiled part of an update: this step's scalars, then every leaf."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax import _packed, _packed_rows, _rounding, _tree
from adam_jax._leaf import Program
from adam_jax._rates import Rate, add_compensated, inverse_correction
from adam_jax._rows import is_rows


@dataclasses.dataclass(frozen=True)
class Plan:
    """An optimizer without its numbers."""

    program: Program
    corrected: tuple[str, ...] = ()  # the rates whose moments get a bias correction
    independent_decay: bool = False
    backend: str = "auto"


def scalars(plan: Plan, values: dict[str, Any], count: Any, log_products: Any) -> tuple[Any, Any]:
    """Returns the numbers ``k`` of the step after ``count``, and the new ``log_products``.

    In ``values``, each decay rate is the pair ``(b, 1 - b)``.
    """
    h: dict[str, Any] = {"eps": 0.0, "eps_root": 0.0, "c1": 1.0, "c1_next": 1.0, "c2": 1.0}
    for name, value in jax.tree.map(lambda x: jnp.asarray(x, float), values).items():
        h[name] = Rate.of(*value) if isinstance(value, tuple) else value
    if plan.program.packing:
        # Numbers are refused when the optimizer is built. A traced rate can only spoil the step.
        for name, limit in (("b1", _packed.LARGEST_B1), ("b2", _packed.LARGEST_B2)):
            if name in h:
                fits = h[name].gain > 1 - limit - 1e-7
                h[name] = h[name]._replace(gain=jnp.where(fits, h[name].gain, jnp.nan))
    if count is not None:
        h["t"] = count.astype(float) + 1
    if "b1" in h:
        h.setdefault("b1_next", h["b1"])
    log_products = dict(log_products)
    for name in plan.corrected:
        rate = h[name]
        if name in log_products:
            log_products[name] = add_compensated(log_products[name], rate.log)
            log_product = log_products[name][0]
        else:
            log_product = h["t"] * rate.log
        h[f"c{name[1]}"] = inverse_correction(log_product)
        if name == "b1":
            h["c1_next"] = inverse_correction(log_product + h["b1_next"].log)

    k = plan.program.rule.scalars(SimpleNamespace(**h))
    if plan.program.packing and "c2" in k:
        k["c2"] *= _packed.nu_correction(k["b2"].gain, h["t"])
    k["step_size"] = -h["learning_rate"] if "learning_rate" in h else 1.0
    if plan.program.decays:
        by = 1.0 if plan.program.trust else -1.0 if plan.independent_decay else k["step_size"]
        k["decay"] = by * h["weight_decay"]
    if "momentum" in h:
        k["momentum"] = h["momentum"]
    return k, log_products


def first_mu_scale(program: Program, k: dict[str, Any], nu_scale: Any) -> Any:
    """Returns a packed state's mu_scale before any step."""
    lasting = program.rule.mu_bound(SimpleNamespace(**k))
    bound = jnp.where(lasting <= _packed.LARGEST_BOUND, lasting, 0)
    return _packed.mu_scale_for(str(program.packing), jax.lax.stop_gradient(bound), nu_scale)


def _scales(
    program: Program, k: dict[str, Any], mu_scale: Any, nu_scale: Any, dense: Any, sparse: Any
) -> dict[str, Any]:
    """Returns each leaf's scales before and after this step, which reaches these leaves."""
    layout, numbers = str(program.packing), SimpleNamespace(**k)
    decay = _packed.nu_decay(layout, program.rule.nu_decay(numbers))
    lasting = program.rule.mu_bound(numbers)
    # A state that was filled with zeros is a fresh one.
    nu_scale = jnp.where(nu_scale == 0, 1, nu_scale)
    mu_scale = jnp.where(mu_scale == 0, first_mu_scale(program, k, nu_scale), mu_scale)
    bound = _packed.next_bound(layout, numbers, lasting, mu_scale, nu_scale)
    nu_new = jnp.where(dense, _packed.next_nu_scale(nu_scale, decay), nu_scale)
    wanted = _packed.mu_scale_for(layout, bound, nu_new)
    mu_new, own = jnp.where(dense, wanted, mu_scale), {}
    if sparse.any():
        settled = lasting <= _packed.LARGEST_BOUND
        mu_new = jnp.where(sparse, _packed_rows.next_mu_scale(mu_scale, wanted, settled), mu_new)
        own["nu_decay"] = jnp.full_like(nu_scale, jax.lax.stop_gradient(decay))
    nu_new = jnp.where(mu_new == mu_new, nu_new, jnp.nan)
    old = {"mu_scale_old": mu_scale, "nu_scale_old": nu_scale}
    return own | old | {"mu_scale_new": mu_new, "nu_scale_new": nu_new}


# Inlined while tracing, or the kernel's lowering could not see the caller's program. Where JAX
# has `Inline`, True means after lowering.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


# Compiled as a whole, so that an update outside jit costs one dispatch.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=_INLINE)
def advance(
    plan: Plan,
    layout: _tree.Layout,
    values: dict[str, Any],
    shared: dict[str, Any],
    columns: dict[str, list[Any]],
) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Returns the new columns and the new ``shared``, which is the state that no leaf owns."""
    program, new = plan.program, dict(shared)
    counts = jax.tree.leaves(shared["counts"])
    count = shared["counts"].get("moments", counts[0] if counts else None)
    new["counts"] = jax.tree.map(optax.safe_increment, shared["counts"])
    k, new["log_products"] = scalars(plan, values, count, shared["log_products"])

    own = {}
    if program.packing:
        dense, sparse = np.zeros((2, max(layout.size, 1)), bool)
        for i, g in zip(layout.ids, columns["grad"], strict=True):
            (sparse if is_rows(g) else dense)[i] = True
        own = _scales(program, k, shared["mu_scale"], shared["nu_scale"], dense, sparse)
        new["mu_scale"], new["nu_scale"] = own["mu_scale_new"], own["nu_scale_new"]
        own |= _rounding.leaf_seeds(count, len(dense), _rounding.to_bits(own["nu_scale_old"]))
    elif count is not None and layout.places:
        own = _rounding.leaf_seeds(count, layout.size)

    numbers, structure = jax.tree.flatten(k)
    program = dataclasses.replace(program, scalars=structure)
    return _tree.run(program, plan.backend, layout, numbers, own, columns), new
