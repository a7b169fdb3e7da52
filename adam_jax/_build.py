"""From an optimizer's public arguments to an `Optimizer`."""

import math
from typing import Any

import jax.numpy as jnp
import optax

from adam_jax import _advance, _checks, _cpu, _packed, _rules
from adam_jax._leaf import Program
from adam_jax._optimizer import Optimizer

# Each numeric argument, and the name that the rules know it by.
_NUMBERS = {
    name: name
    for name in (
        *("learning_rate", "weight_decay", "b1", "b2", "eps", "eps_root", "threshold"),
        *("momentum", "initial_scale", "clip_value_fn", "a", "b"),
    )
} | {"decay": "b2", "step_size": "learning_rate", "initial_accumulator_value": "initial_scale"}
_OPTIONAL = ("weight_decay", "momentum")


def build(
    rule: _rules.Rule, arguments: dict[str, Any], *links: str
) -> optax.GradientTransformationExtraArgs:
    """Returns ``rule`` followed by ``links``. ``arguments`` is a public function's ``locals()``."""
    numbers = {
        _NUMBERS[name]: _checks.number(name, value)
        for name, value in arguments.items()
        if name in _NUMBERS and not (value is None and name in _OPTIONAL)
    }
    if isinstance(rule, _rules.ADOPT) and not arguments["use_clipping"]:
        numbers["clip_value_fn"] = math.inf
    dtypes = {n: _checks.moment_dtype(n, arguments.get(n)) for n in ("mu_dtype", "nu_dtype")}
    packed = _checks.choice("storage", arguments.get("storage", "float")) == "packed"
    if packed:
        _check_packable(rule, numbers, dtypes)
    rounding = _checks.choice("rounding", arguments.get("rounding", "nearest"))
    backend = _checks.choice("backend", arguments.get("backend", "auto"))
    if backend == "kernel":
        _cpu.require()

    decay = numbers.get("weight_decay", 0.0)
    program = Program(
        rule,
        packing=rule.packing if packed else None,
        decays=not (isinstance(decay, float) and decay == 0),
        trust="trust" in links,
        nesterov_trace="trace" in links and bool(arguments["nesterov"]),
        rounding=rounding,
    )
    corrected = tuple(
        rate
        for rate, flag in (("b1", "bias_correction_mu"), ("b2", "bias_correction_nu"))
        if rate in numbers and arguments.get("bias_correction") and arguments.get(flag, True)
    )
    independent = bool(arguments.get("independent_decay"))
    plan = _advance.Plan(program, corrected, independent, backend)
    links = ("moments", *links, *(["residual"] if rounding == "compensated" else []))
    mask, is_direction = arguments.get("mask"), "rounding" not in arguments
    return Optimizer(plan, numbers, links, mask, is_direction=is_direction, **dtypes).as_optax()


def _check_packable(rule: _rules.Rule, numbers: dict[str, Any], dtypes: dict[str, Any]) -> None:
    b1, b2 = numbers.get("b1"), numbers.get("b2")
    remedy = "Use nu_dtype='bfloat16' instead, with mu_dtype='bfloat16' if there is a mu."
    if rule.packing is None:
        why = "need the difference of two moments, which it holds too coarsely"
        why = why if len(rule.slots) == 2 else f"keep {rule.slots}, and it holds just mu and nu"
        raise ValueError(
            f'storage="packed" does not suit {type(rule).__name__}: its steps {why}. {remedy}'
        )
    for name, dtype in dtypes.items():
        if dtype is not None:
            raise ValueError(f'{name}={dtype} has no effect on storage="packed". Pass only one.')
    if numbers.get("clip_value_fn") is math.inf:
        raise ValueError(f'storage="packed" needs a bounded mu, so use_clipping=True. {remedy}')
    if isinstance(clip := numbers.get("clip_value_fn"), float) and clip > _packed.LARGEST_BOUND:
        raise ValueError(
            f'clip_value_fn={clip} lets mu grow too large for storage="packed". '
            f"Pass at most {_packed.LARGEST_BOUND}. {remedy}"
        )
    if isinstance(b1, float) and b1 > _packed.LARGEST_B1 + 1e-7:
        raise ValueError(
            f'b1={b1} is too near 1 for storage="packed", whose noise would outlive the gradients. '
            f"Pass at most {_packed.LARGEST_B1}. {remedy}"
        )
    if not isinstance(b2, float):
        return
    if b2 > _packed.LARGEST_B2 + 1e-7:
        raise ValueError(
            f'b2={b2} is too near 1 for storage="packed". '
            f'Pass at most {_packed.LARGEST_B2}, or storage="float".'
        )
    if isinstance(b1, float) and rule.packing != "adopt":
        limit, written = (
            (b2 * (1 + 1e-7), "b2") if rule.packing == "adamax" else (b2**0.5, "sqrt(b2)")
        )
        if b1 >= limit and b1 > 0:
            raise ValueError(
                f'b1={b1} and b2={b2} do not suit storage="packed": above b1 = {written}, mu can '
                'outgrow nu without bound. Lower b1, raise b2, or use storage="float".'
            )


def amsgrad_rule(arguments: dict[str, Any]) -> tuple[_rules.Rule, dict[str, Any]]:
    convention = _checks.choice("convention", arguments["convention"])
    paper = {"bias_correction": False} if convention == "paper" else {}
    return _rules.AMSGrad(correct_before_max=convention == "optax"), arguments | paper


def fourth_root(count: Any) -> Any:
    return jnp.asarray(count, float) ** 0.25
