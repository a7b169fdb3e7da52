"""Every choice of a back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adam_jax._backends import placement, xla
from adam_jax._backends.interface import Backend, Site, UnsupportedError, describe
from adam_jax._base.hyper import choice
from adam_jax._leaf.records import Group, Leaf
from adam_jax._leaf.squares import Sums

Run = Callable[[Group], list[Leaf]]


# A primitive's rules can be registered only through jax.interpreters, which JAX may remove.
_unloaded = None
try:
    from adam_jax._backends import gpu, late, lean
    from adam_jax._backends import sums as late_sums
    from adam_jax._backends.cpu import kernel

    _FAST: tuple[Backend, ...] = kernel.Kernel(), gpu.Gpu(), lean.Lean()
except Exception as error:
    _FAST, _unloaded = (), describe(error)


def _refusal(reason: str) -> ValueError:
    return ValueError(f'backend="kernel" cannot run here: {reason}. Or pass backend="auto".')


def checked(option: object) -> str:
    """Returns the option ``backend``. To insist on the kernel where it is absent is an error."""
    name = choice("backend", option, ("auto", "kernel", "xla"))
    if name == "kernel" and (reason := _unloaded or kernel.absence()):
        raise _refusal(reason)
    return name


def _allowed(option: str) -> list[Backend]:
    return [backend for backend in _FAST if option != "xla" or backend.name == "xla"]


def _takes(backend: Backend, option: str, group: Group, site: Site | None) -> bool:
    is_wanted = option == backend.name == "kernel" or backend.pays(group, site)
    return is_wanted and not backend.obstacle(group, site)


def _first_working(option: str, attempt: Callable[[Backend], Any]) -> Any:
    """Returns the first attempt's result. A failure stops training only if it was insisted on."""
    for backend in _allowed(option):
        try:
            if made := attempt(backend):
                return made
        except UnsupportedError:
            pass
        except Exception as error:
            if option == backend.name == "kernel":
                raise _refusal(describe(error)) from error
    return None


def _lower(option: str, group: Group, site: Callable[[], Site], lower: Callable[[Run], Any]) -> Any:
    def attempt(backend: Backend) -> Any:
        takes = _takes(backend, option, group, site())
        return takes and lower(functools.partial(backend.run, site=site()))

    return _first_working(option, attempt) or lower(xla.run)


@functools.cache
def _sums_lowering(option: str) -> Callable[..., Any]:
    def choose(site: Callable[[], Site], lower: Callable[[Any], Any]) -> Any:
        def attempt(backend: Backend) -> Any:
            return lower(functools.partial(backend.sums, site=site()))

        return _first_working(option, attempt) or lower(Sums.plain)

    return choose


def sums(option: str, wanted: Sums, g: Array, factor: Array | None) -> list[Array]:
    """Returns the sums of ``(factor g)^2`` for each row and for each column."""
    g, factor = lax.stop_gradient((g, jnp.float32(1) if factor is None else factor))
    if not (_FAST and isinstance(g.size, int)):
        return wanted.plain(g, factor)
    return late_sums.bind(wanted, g, factor, _sums_lowering(option))


def _first(option: str, group: Group) -> list[Leaf]:
    if any(_takes(x, option, group, None) for x in _allowed(option)) and placement.keeps_types(
        group
    ):
        return late.bind(group, _lower, option)
    return xla.run(group)


def run(option: str, group: Group) -> list[Leaf]:
    """Returns each leaf's results. The last word is had at lowering, when the site is known."""
    first = functools.partial(_first, option)
    is_explicit = any(mesh.explicit_axes for mesh in placement.meshes(group))
    return placement.on_explicit_mesh(first, group) if is_explicit else first(group)


def which_backend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Returns "kernel" if ``function(*args, **kwargs)`` calls the CPU kernel, and otherwise "xla".

    It reads the lowered program, so it sees sharding, ``vmap`` and ``grad``. Nothing is run.

    >>> tx, w = adam_jax.adam(backend="xla"), jnp.ones(1000)
    >>> adam_jax.which_backend(lambda w, s: adam_jax.step(tx, w, w, s), w, tx.init(w))
    'xla'
    """
    jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
    text = jitted.lower(*args, **kwargs).as_text()
    return "kernel" if "custom_call @adam_jax_" in text else "xla"
