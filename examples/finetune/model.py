"""GPT-2 in plain JAX, on the weights and names of its Hugging Face checkpoints."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
import safetensors.numpy

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
Params = dict[str, jax.Array]
# The values of GPT-2's options that `logits` implements. The first is the default.
IMPLEMENTED = {
    "activation_function": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "tie_word_embeddings": [True],
    "add_cross_attention": [False],
    "pruned_heads": [{}],
}


class Config(NamedTuple):
    n_layer: int
    n_head: int
    n_positions: int
    layer_norm_epsilon: float


def fetch(model: str) -> Path:
    """Returns the folder of a model, which is downloaded unless ``model`` is a folder."""
    files = [CONFIG, TOKENIZER, WEIGHTS]
    if not Path(model).is_dir():
        model = huggingface_hub.snapshot_download(model, allow_patterns=files)
    if missing := [name for name in files if not Path(model, name).is_file()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}. Pass a GPT-2 model as --model.")
    return Path(model)


def read_config(folder: Path) -> Config:
    config = json.loads((folder / CONFIG).read_bytes())
    if (kind := config.get("model_type")) != "gpt2":
        raise ValueError(f"{folder} holds a model of type {kind}. Pass a GPT-2 model as --model.")
    for name, values in IMPLEMENTED.items():
        if config.get(name, values[0]) not in values:
            raise ValueError(
                f"{folder} has {name}={config[name]!r}, which this example does not implement. "
                f"Pass a --model with {name}={values[0]!r}."
            )
    return Config(*(config[name] for name in Config._fields))


def read_weights(folder: Path, dtype: Any) -> Params:
    # The rest are the causal masks, and a copy of the embedding.
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
        return {
            name.removeprefix("transformer."): jnp.array(file.get_tensor(name).astype(dtype))
            for name in file.keys()  # noqa: SIM118
            if not name.endswith(unused)
        }


def save(params: Params, source: Path, folder: Path) -> None:
    """Writes a model that `fetch` accepts, with the configuration and tokenizer of ``source``."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (CONFIG, TOKENIZER):
        shutil.copyfile(source / name, folder / name)
    arrays = {f"transformer.{name}": np.asarray(x) for name, x in params.items()}
    safetensors.numpy.save_file(arrays, folder / WEIGHTS, metadata={"format": "pt"})


def stacked(config: Config, params: Params) -> Params:
    """Returns the weights with one array for all blocks under each name, such as h.ln_1.bias."""
    blocks = [_block(params, f"h.{i}.") for i in range(config.n_layer)]
    rest = {name: x for name, x in params.items() if not name.startswith("h.")}
    return rest | {f"h.{name}": jnp.stack([x[name] for x in blocks]) for name in blocks[0]}


def unstacked(params: Params) -> Params:
    rest = {name: x for name, x in params.items() if not name.startswith("h.")}
    stacks = _block(params, "h.").items()
    return rest | {f"h.{i}.{name}": x for name, stack in stacks for i, x in enumerate(stack)}


def _block(params: Params, prefix: str) -> Params:
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Computes in float32, whatever the weights are stored in. `stacked` blocks run in a scan."""
    params, (batch, length) = optax.tree.cast(params, jnp.float32), tokens.shape

    def norm(w: Params, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon, algorithm="stable")
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(w: Params, name: str, x: jax.Array) -> jax.Array:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def block(x: jax.Array, w: Params) -> jax.Array:
        qkv = linear(w, "attn.c_attn", norm(w, "ln_1", x))
        q, k, v = jnp.unstack(qkv.reshape(batch, length, 3, config.n_head, -1), axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(w, "attn.c_proj", attended.reshape(x.shape))
        return x + linear(w, "mlp.c_proj", jax.nn.gelu(linear(w, "mlp.c_fc", norm(w, "ln_2", x))))

    x = params["wte.weight"][tokens] + params["wpe.weight"][:length]
    x = x.reshape(batch * length, -1)
    if "h.ln_1.bias" in params:
        x, _ = jax.lax.scan(
            lambda x, w: (jax.checkpoint(block)(x, w), None), x, _block(params, "h.")
        )
    else:
        for i in range(config.n_layer):
            x = block(x, _block(params, f"h.{i}."))
    return (norm(params, "ln_f", x) @ params["wte.weight"].T).reshape(batch, length, -1)


def loss(config: Config, params: Params, windows: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy, in nats, of each token of ``windows`` but the first."""
    predicted = logits(config, params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(predicted, windows[:, 1:]).mean()
