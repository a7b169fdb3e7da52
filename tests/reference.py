"""The optimizers in float64 NumPy, from their formulas. It shares no code with the package.

The first axis of the gradients is time. The weight stays fixed, so that every step can be
compared on its own.
"""

from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np

_COMMON = {
    **{"learning_rate": 1e-3, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0.0},
    **{"weight_decay": 0.0, "independent_decay": False, "initial_scale": 0.0},
    **{"nesterov": False, "bias_correction": True, "momentum": None, "cautious": False},
}
DEFAULTS = {
    "adam": {},
    "adamw": {"weight_decay": 1e-4},
    "nadam": {"nesterov": True},
    "nadamw": {"nesterov": True, "weight_decay": 1e-4},
    "amsgrad": {"convention": "optax"},
    "adamax": {"learning_rate": 2e-3},
    "adamaxw": {"learning_rate": 2e-3, "weight_decay": 1e-4},
    "radam": {"threshold": 5.0},
    "rmsprop": {"decay": 0.9, "bias_correction": False, "eps_in_sqrt": True, "centered": False},
    "adamnc": {"bias_correction": False},
    "adopt": {"b2": 0.9999, "eps": 1e-6, "use_clipping": True},
    "adabelief": {"eps": 1e-16, "eps_root": 1e-16},
    "yogi": {"eps": 1e-3, "initial_scale": 1e-6},
    "lamb": {"eps": 1e-6},
    "adam_atan2": {"a": 1.27, "b": 1.0},
    "ademamix": {"b3": 0.9999, "alpha": 5.0},
    "adan": {"b1": 0.98, "b2": 0.92, "b3": 0.99, "eps_root": 1e-8},
}


def recur(step, start, *series):
    out, x = np.empty_like(series[0]), start
    for i, row in enumerate(zip(*series, strict=True)):
        out[i] = x = step(x, *row)
    return out


def average(x, b, start=0.0):
    return recur(lambda m, added, b: b * m + added, start, (1 - b) * x, b.ravel())


def divide(a, b):
    return a / np.where(b == 0, 1, b)


def correction(b):
    with np.errstate(divide="ignore"):
        return -np.expm1(np.cumsum(np.log(b), axis=0))


def rectification(b2, t, threshold):
    """RAdam's factor, or NaN before it is in force. float64 is too short for b2 near 1."""
    with localcontext(prec=50):
        b = Decimal(b2)
        limit = 2 / (1 - b) - 1
        rho = limit - 2 * t * b**t / (1 - b**t)
        if rho < threshold:
            return np.nan
        return float((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5


def run(name, grads, weight=0.0, **options):
    """Returns every step's ``update``, ``mu`` and ``nu``."""
    o = SimpleNamespace(**_COMMON | DEFAULTS[name] | options)
    g = np.asarray(grads).astype(complex if np.iscomplexobj(grads) else float)
    w = np.asarray(weight).astype(g.dtype)
    t = np.arange(1, len(g) + 1).reshape(-1, *[1] * (g.ndim - 1))

    def series(x, ahead=0):
        if not callable(x):
            return np.full(t.shape, float(x))
        return np.reshape([float(x(i + ahead)) for i in range(len(g))], t.shape)

    b1, b2 = series(o.b1), series(o.decay if name == "rmsprop" else o.b2)
    b2 = 1 - 1 / t if name == "adamnc" else b2
    corrected = o.bias_correction and getattr(o, "convention", None) != "paper"
    c1, c2 = (correction(b1), correction(b2)) if corrected else (1.0, 1.0)
    g2 = np.abs(g) ** 2
    m, v = average(g, b1), average(g2, b2, o.initial_scale)
    mean = m / c1
    if o.nesterov:
        ahead = series(o.b1, 1)
        mean = ahead * m / (1 - (1 - c1) * ahead) + (1 - b1) * g / c1

    def over_root(x, square):
        return divide(x, np.sqrt(square + o.eps_root) + o.eps)

    if name == "amsgrad":
        peak = np.maximum.accumulate
        u = over_root(mean, peak(v / c2) if o.convention == "optax" else peak(v) / c2)
    elif name in ("adamax", "adamaxw"):
        v = recur(lambda v, x, b: np.maximum(b * v, x), 0.0, np.abs(g) + o.eps, b2.ravel())
        u = divide(mean, v)
    elif name == "radam":
        r = [rectification(b, i + 1, o.threshold) for i, b in enumerate(b2.ravel())]
        r = np.reshape(r, t.shape)
        u = np.where(np.isnan(r), mean, r * over_root(mean, v / c2))
    elif name == "rmsprop":
        m = average(g, b2) if o.centered else None
        spread = v / c2 - (np.abs(m / c2) ** 2 if o.centered else 0)
        u = divide(g, np.sqrt(spread + o.eps) if o.eps_in_sqrt else np.sqrt(spread) + o.eps)
    elif name == "adopt":
        v = average(g2, np.where(t > 1, b2, 0))
        z = divide(g, np.maximum(np.sqrt(np.roll(v, 1, axis=0)), o.eps)) * (t > 1)
        limit = (t - 1) ** 0.25 if o.use_clipping else np.inf
        z = _by_parts(lambda x: np.clip(x, -limit, limit), z)
        m = average(z, b1)
        u = b1 * m + (1 - b1) * z if o.nesterov else m
    elif name == "adabelief":
        v = average(np.abs(g - m) ** 2 + o.eps_root / (1 - b2), b2)
        u = divide(mean, np.sqrt(v / c2) + o.eps)
    elif name == "ademamix":
        u = over_root(mean + series(o.alpha) * average(g, series(o.b3)), v / c2)
    elif name == "adan":
        change, b3 = np.diff(g, axis=0, prepend=g[:1]), series(o.b3)
        v = average(np.abs(g + (1 - b2) * change) ** 2, b3)
        ahead = mean + (1 - b2) * average(change, b2) / c2
        u = over_root(ahead, v / (correction(b3) if corrected else 1.0))
    elif name == "adam_atan2":
        u = o.a * _by_parts(lambda x: np.arctan2(x, o.b * np.sqrt(v / c2)), mean)
    else:
        if name == "yogi":
            v = recur(
                lambda v, x, b: v - (1 - b) * np.sign(v - x) * x, o.initial_scale, g2, b2.ravel()
            )
        u = over_root(mean, v / c2)

    if o.cautious:
        agrees = (u * g.conj()).real > 0
        u = u * agrees / np.maximum(agrees.reshape(len(u), -1).mean(1), 1e-3).reshape(t.shape)
    lr, decay = series(o.learning_rate), series(o.weight_decay) * w
    if name == "lamb":
        u = u + decay
        size = np.linalg.norm(u.reshape(len(u), -1), axis=1).reshape(t.shape)
        u = -lr * u * np.where(size * np.linalg.norm(w) == 0, 1, divide(np.linalg.norm(w), size))
    else:
        u = -lr * u - (1 if o.independent_decay else lr) * decay
    if o.momentum is not None:
        total = recur(lambda total, x: o.momentum * total + x, 0.0, u)
        u = u + o.momentum * total if o.nesterov else total
    return SimpleNamespace(update=u, mu=m, nu=v)


def _by_parts(fn, x):
    return fn(x.real) + 1j * fn(x.imag) if np.iscomplexobj(x) else fn(x)
