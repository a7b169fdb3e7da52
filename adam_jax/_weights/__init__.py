"""The ways in which a weight takes its step, by the name that the option ``rounding`` takes."""

from adam_jax._weights.formats import Compensated, Nearest, Stochastic

FORMATS = {weights.name: weights for weights in (Stochastic(), Compensated(), Nearest())}
