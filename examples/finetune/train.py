"""The optimizer, the training loop and its checkpoints."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

import adam_jax
from examples.finetune import model, text

# Each name's dtype for the weights, and its AdamW.
SETUPS: dict[str, tuple[Any, Any]] = {
    "optax-float32": (jnp.float32, optax.adamw),
    "optax-bfloat16": (jnp.bfloat16, optax.adamw),
    "stochastic": (jnp.bfloat16, functools.partial(adam_jax.adamw, storage="packed")),
    "compensated": (
        jnp.bfloat16,
        functools.partial(adam_jax.adamw, storage="packed", rounding="compensated"),
    ),
    "byte": (jnp.bfloat16, functools.partial(adam_jax.adamw, storage="byte")),
    "byte-float32": (jnp.float32, functools.partial(adam_jax.adamw, storage="byte")),
    "layerwise": (jnp.bfloat16, functools.partial(adam_jax.adamw, storage="packed")),
}


def _setting(default: Any, help: str, least: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "least": least})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that decides the result, apart from the text."""

    model: str = _setting("distilbert/distilgpt2", "a GPT-2 on huggingface.co, or a folder")
    setup: str = _setting("stochastic", f"one of {', '.join(SETUPS)}")
    steps: int = _setting(150, "optimizer steps", 1)
    micro_batches: int = _setting(2, "gradients averaged in a step", 1)
    batch_size: int = _setting(1, "windows in a micro-batch", 1)
    length: int = _setting(128, "tokens predicted in a window", 1)
    held_out: int = _setting(64, "windows held out at the end of the text, up to a tenth", 1)
    learning_rate: float = _setting(5e-5, "reached after a tenth of the steps", 0)
    weight_decay: float = _setting(0.1, "for the matrices, without the embeddings", 0)
    b2: float = _setting(0.999, "the decay rate of the second moment", 0)
    seed: int = _setting(0, "for the order of the windows", 0)

    def __post_init__(self) -> None:
        if self.setup not in SETUPS:
            raise ValueError(f"--setup {self.setup} is not known. Pass one of {list(SETUPS)}.")
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), field.metadata["least"]
            if least is not None and not least <= value < np.inf:
                raise ValueError(
                    f"{flag(field.name)} {value} is out of range. Pass {least} or more."
                )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def optimizer(settings: Settings) -> Any:
    dtype, adamw = SETUPS[settings.setup]
    peak, warm_up = settings.learning_rate, settings.steps // 10
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warm_up + 1), peak, warm_up, settings.steps
    )
    decayed = adam_jax.mask(exclude=["wte", "wpe", "ln_*", "bias"])
    links, chain = [adam_jax.clip_by_global_norm(1.0)], adam_jax.chain
    if adamw is optax.adamw:
        # Optax computes in the gradient's dtype, which without accumulation is the weights'.
        links.append(optax.stateless(lambda grads, _: optax.tree.cast(grads, dtype)))
        chain = optax.chain
    numbers = {"b2": settings.b2, "weight_decay": settings.weight_decay}
    tx = chain(*links, adamw(schedule, **numbers, mask=decayed))
    if settings.setup != "layerwise":
        tx = adam_jax.accumulate(tx, settings.micro_batches)
    return adam_jax.skip_bad_steps(tx)


def first_weights(settings: Settings, folder: Path) -> model.Params:
    params = model.read_weights(folder, SETUPS[settings.setup][0])
    is_stacked = settings.setup == "layerwise"
    return model.stacked(model.read_config(folder), params) if is_stacked else params


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def _call(
    config: model.Config, settings: Settings, tx: Any, params: Any, state: Any, windows: Any
) -> Any:
    loss_fn = functools.partial(model.loss, config)
    if settings.setup == "layerwise":
        train = adam_jax.value_and_step(tx, loss_fn, micro_batches=settings.micro_batches)
        return train(params, state, windows)
    loss, grads = jax.value_and_grad(loss_fn)(params, windows)
    if (
        settings.setup == "optax-bfloat16"
    ):  # `step` would mend the rounding that this setup is to show.
        updates, state = tx.update(grads, state, params)
        return loss, optax.apply_updates(params, updates), state
    return loss, *adam_jax.step(tx, params, grads, state)


def take_step(
    config: model.Config, settings: Settings, tx: Any, carry: tuple, windows: np.ndarray, step: int
) -> tuple[float, tuple]:
    """Returns the mean loss, and the new weights and state."""
    numbers = range(step * settings.micro_batches, (step + 1) * settings.micro_batches)
    batches = [text.batch(windows, n, settings.batch_size, settings.seed) for n in numbers]
    losses = []
    for batch in [np.concatenate(batches)] if settings.setup == "layerwise" else batches:
        loss, *carry = _call(config, settings, tx, *carry, batch)
        losses.append(float(loss))
    return float(np.mean(losses)), tuple(carry)


_loss = jax.jit(model.loss, static_argnums=0)


def held_out_loss(config: model.Config, params: Any, windows: np.ndarray) -> float:
    return float(np.mean([float(_loss(config, params, window[None])) for window in windows]))


def _claim(out: Path, run: dict[str, Any], resuming: bool) -> None:
    """Records which run ``out`` belongs to, and refuses to resume another one."""
    record = out / "run.json"
    if not resuming:
        record.write_text(json.dumps(run, indent=2))
        return
    old = json.loads(record.read_bytes())
    if changed := [f"{name}={old.get(name)}" for name in run if old.get(name) != run[name]]:
        raise ValueError(
            f"{out} holds checkpoints of a run with {', '.join(changed)}. Pass the same text and "
            "options to resume it, or another --out."
        )


def train(
    content: str, settings: Settings, out: Path, checkpoint_every: int = 20
) -> dict[str, Any]:
    """Fine-tunes on ``content``, from the last checkpoint in ``out`` if there is one."""
    folder = model.fetch(settings.model)
    config = model.read_config(folder)
    if folder.resolve() == (out / "model").resolve():
        raise ValueError(f"This run would overwrite --model {folder}. Pass another --out.")
    if settings.length > config.n_positions:
        raise ValueError(
            f"--length {settings.length} is too long. Pass {config.n_positions} or less."
        )
    tokens = text.tokenize(content, folder / model.TOKENIZER)
    windows, held_out = text.split(tokens, settings.length, settings.held_out)
    tx = optimizer(settings)

    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager((out / "checkpoints").resolve(), options=options) as checkpoints:
        start = checkpoints.latest_step() or 0
        digest = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
        _claim(out, dataclasses.asdict(settings) | {"text": digest}, resuming=start > 0)
        params = first_weights(settings, folder)
        before = held_out_loss(config, params, held_out)
        if start:
            outline = jax.eval_shape(lambda params: (params, tx.init(params)), params)
            params, state = checkpoints.restore(start, args=ocp.args.StandardRestore(outline))
        elif settings.setup == "compensated":
            params, state = adam_jax.cast_weights(tx, model.read_weights(folder, jnp.float32))
        else:
            state = jax.jit(tx.init)(params)

        steps = range(start, settings.steps)
        bar = tqdm(steps, initial=start, total=settings.steps, unit="step", disable=None)
        for step in bar:
            loss, (params, state) = take_step(config, settings, tx, (params, state), windows, step)
            bar.set_postfix(loss=loss, skipped=int(adam_jax.skip_count(state)))
            done = step + 1
            if checkpoint_every and (done % checkpoint_every == 0 or done == settings.steps):
                checkpoints.save(done, args=ocp.args.StandardSave((params, state)))

    skipped = int(adam_jax.skip_count(state))
    del state
    model.save(
        model.unstacked(params) if settings.setup == "layerwise" else params, folder, out / "model"
    )
    after = held_out_loss(config, params, held_out)
    return {
        "tokens": len(tokens),
        "resumed_at": start,
        "skipped": skipped,
        "loss_before": before,
        "loss_after": after,
    }
