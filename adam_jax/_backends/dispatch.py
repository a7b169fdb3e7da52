"""Every choice of a back end."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from adam_jax._backends import placement, xla
from adam_jax._backends.interface import Backend, Site, UnsupportedError, describe
from adam_jax._base.hyper import choice
from adam_jax._leaf.records import Group, Leaf

Run = Callable[[Group], list[Leaf]]


# A primitive's rules can be registered only through jax.interpreters, which JAX may remove.
_unloaded = None
try:
    from adam_jax._backends import late
    from adam_jax._backends.cpu.kernel import Kernel

    _FAST: dict[str, Backend] = {backend.name: backend for backend in (Kernel(),)}
except Exception as error:
    _FAST, _unloaded = {}, describe(error)


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(f'backend="{name}" cannot run here: {reason}. Or pass backend="auto".')


def checked(option: object) -> str:
    """Returns the option ``backend``. To insist on one that is absent is an error."""
    name = choice("backend", option, ("auto", *(_FAST or ["kernel"]), "xla"))
    if name not in ("auto", "xla") and (reason := _unloaded or _FAST[name].absence()):
        raise _refusal(name, reason)
    return name


def _candidates(option: str, group: Group, site: Site | None) -> Iterator[Backend]:
    for name, backend in _FAST.items():
        wanted = option == name or (option == "auto" and backend.pays(group, site))
        if wanted and not backend.obstacle(group, site):
            yield backend


def _lower(option: str, group: Group, site: Callable[[], Site], lower: Callable[[Run], Any]) -> Any:
    """Lowers the first back end that works. Under "auto", no failure of one stops training."""
    try:
        for backend in _candidates(option, group, site()):
            return lower(backend.run)
    except UnsupportedError:
        pass
    except Exception as error:
        if option != "auto":
            raise _refusal(option, describe(error)) from error
    return lower(xla.run)


def _first(option: str, group: Group) -> list[Leaf]:
    possible = any(_candidates(option, group, None))
    return late.bind(group, _lower, option) if possible else xla.run(group)


def run(option: str, group: Group) -> list[Leaf]:
    """Returns each leaf's results. The last word is had at lowering, when the site is known."""
    meshes = placement.meshes(group)
    first = functools.partial(_first, option if all(x.size <= 1 for x in meshes) else "xla")
    is_explicit = any(mesh.explicit_axes for mesh in meshes)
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
