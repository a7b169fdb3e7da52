"""Your own rule or storage, with everything that the built-in ones get. See docs/architecture.md.

>>> from adam_jax import extend
>>> class Signum(extend.Rule):
...     slots = (extend.Slot("m"),)
...     hypers = (extend.Hyper.rate("b1", 0.9),)
...
...     def advance(self, k, g, old, weight):
...         return (k.b1.average(old.m, g),)
...
...     def direction(self, k, g, old, new, weight):
...         return jnp.sign(new.m)
>>> tx = extend.optimizer(Signum(), 0.25)
>>> print(adam_jax.step(tx, 1.0, 3.0, tx.init(1.0))[0])
0.75
"""

from adam_jax._base.hyper import Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Rule, Slot
from adam_jax._engine.build import optimizer, scale_by
from adam_jax._numerics.elementwise import root, square
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rates import Rate
from adam_jax._numerics.rounding import rounded
from adam_jax._storage import register_storage
from adam_jax._storage.interface import SlotState, Storage
from adam_jax._tools.inspect import read_slots, write_slots

__all__ = [
    "Hyper",
    "Noise",
    "Numbers",
    "Rate",
    "Rule",
    "Slot",
    "SlotState",
    "Storage",
    "optimizer",
    "read_slots",
    "register_storage",
    "root",
    "rounded",
    "scale_by",
    "square",
    "write_slots",
]
