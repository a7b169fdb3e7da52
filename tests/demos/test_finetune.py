"""The fine-tuning example, on a tiny GPT-2 that is made here."""

import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
from support import noise

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding", module="orbax")
    from examples.finetune import model, text, train
    from examples.finetune.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding")

WORDS = ["the", "café", "is", "open", "and", "we", "go", "in"]
TEXT = (" ".join(WORDS) + "\n") * 60
WIDTH, LENGTH = 16, 8
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    config = {"n_layer": 1, "n_head": 2, "n_positions": LENGTH, "layer_norm_epsilon": 1e-5}
    (folder / model.CONFIG).write_text(json.dumps(config | {"model_type": "gpt2"}))
    vocabulary = {word: i for i, word in enumerate(["?", *WORDS])}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (folder / model.TOKENIZER).write_text(json.dumps(tokenizer | {"model": words}))
    weights = {"wte.weight": noise(9, WIDTH) / 4, "wpe.weight": noise(LENGTH, WIDTH, seed=1) / 4}
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for seed, (name, (rows, columns)) in enumerate(sizes.items(), 2):
        weights[f"h.0.{name}.weight"] = noise(rows * WIDTH, columns * WIDTH, seed=seed) / 8
        weights[f"h.0.{name}.bias"] = noise(columns * WIDTH, seed=seed) / 8
    for seed, name in enumerate(["h.0.ln_1", "h.0.ln_2", "ln_f"]):
        weights[f"{name}.weight"], weights[f"{name}.bias"] = noise(2, WIDTH, seed=seed) / 8
        weights[f"{name}.weight"] += 1
    weights["h.0.attn.bias"] = np.ones((1, 1, LENGTH, LENGTH), np.float32)
    named = {f"transformer.{name}": x for name, x in weights.items()}
    safetensors.numpy.save_file(named, folder / model.WEIGHTS)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


def arguments(tiny, out, *more):
    options = f"--length {LENGTH} --steps 120 --learning-rate 0.003 --checkpoint-every 0".split()
    return [str(tiny / "text.txt"), "--model", str(tiny), "--out", str(out), *options, *more]


def test_the_model_is_gpt2(tiny):
    params = model.read_weights(tiny, "float32")
    w, tokens = (
        {name: np.asarray(x, float) for name, x in params.items()},
        np.array([3, 1, 4, 1, 5]),
    )

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][:5]
    q, k, v = np.reshape(np.hsplit(linear("attn.c_attn", norm("h.0.ln_1", x)), 6), (3, 2, 5, 8))
    scores = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 8**0.5))
    x += linear("attn.c_proj", np.hstack(scores / scores.sum(2, keepdims=True) @ v))
    h = linear("mlp.c_fc", norm("h.0.ln_2", x))
    x += linear("mlp.c_proj", h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))))
    got = jax.jit(model.logits, static_argnums=0)(model.read_config(tiny), params, tokens[None])[0]
    np.testing.assert_allclose(got, norm("ln_f", x) @ w["wte.weight"].T, atol=1e-5)


def test_stacked_blocks_are_the_same_model(tiny):
    params, config = (
        model.read_weights(tiny, "float32"),
        model.read_config(tiny)._replace(n_layer=2),
    )
    params |= {name.replace("h.0", "h.1"): -x for name, x in params.items() if "h.0" in name}
    stacked, logits = model.stacked(config, params), jax.jit(model.logits, static_argnums=0)
    chex.assert_trees_all_equal(model.unstacked(stacked), params)
    tokens = np.array([[3, 1, 4, 1, 5]])
    np.testing.assert_allclose(*(logits(config, x, tokens) for x in (stacked, params)), atol=1e-5)


def test_bfloat16_with_packed_state_ends_where_float32_does(tiny, tmp_path, capsys):
    results = {}
    for setup in "optax-float32", "stochastic", "compensated", "layerwise", "byte":
        main(arguments(tiny, tmp_path / setup, "--setup", setup))
        results[setup] = json.loads(capsys.readouterr().out)
        assert results[setup]["loss_after"] < results[setup]["loss_before"] / 4
    want = pytest.approx(results["optax-float32"]["loss_after"], abs=0.01)
    assert results["stochastic"]["loss_after"] == want
    assert results["compensated"]["loss_after"] == want
    assert results["layerwise"]["loss_after"] == want
    # What was saved is a model again.
    saved = tmp_path / "layerwise" / "model"
    main(arguments(tiny, tmp_path / "again", "--model", str(saved)))
    assert json.loads(capsys.readouterr().out)["loss_before"] == pytest.approx(
        results["layerwise"]["loss_after"], rel=1e-5
    )


def test_the_bfloat16_baseline_is_optax_on_bfloat16_gradients():
    settings = train.Settings(setup="optax-bfloat16", steps=1, micro_batches=1, learning_rate=0.1)
    params = dict.fromkeys(["wte", "wpe", "ln_f", "bias"], jnp.asarray(noise(64), "bfloat16"))
    grads = optax.tree.scale(2.0**-5, params)
    got, want = (
        jax.jit(tx.update)(grads, tx.init(params), params)[0]
        for tx in (train.optimizer(settings), optax.adam(0.1))
    )
    chex.assert_trees_all_close(got, want, rtol=2.0**-7)


def test_a_killed_run_resumes_bit_for_bit(tiny, tmp_path, capsys):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    main(arguments(tiny, whole))
    want = json.loads(capsys.readouterr().out)

    command = [sys.executable, "-m", "examples.finetune"]
    command += arguments(tiny, killed, "--checkpoint-every", "1")
    with subprocess.Popen(command, cwd=ROOT) as child:
        while not any(int(p.name) > 2 for p in killed.glob("checkpoints/*") if p.name.isdigit()):
            assert child.poll() is None
            time.sleep(0.01)
        child.kill()
    assert not (killed / "model").exists()

    with pytest.raises(SystemExit):
        main(arguments(tiny, killed, "--seed", "1"))
    assert "checkpoints of a run with seed=0" in capsys.readouterr().err
    main(arguments(tiny, killed, "--checkpoint-every", "100"))
    got = json.loads(capsys.readouterr().out)
    assert 2 < got["resumed_at"] < 120
    assert got["loss_after"] == want["loss_after"]
    assert len({(out / "model" / model.WEIGHTS).read_bytes() for out in (whole, killed)}) == 1


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.replace("é", "e\u0301").encode(), "utf-8"),
        (TEXT.encode("utf-16"), "utf-16"),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
    ids=["bom", "crlf", "cr", "nfd", "utf-16", "cp1252"],
)
def test_text_as_other_systems_save_it(tmp_path, data, encoding):
    (tmp_path / "text").write_bytes(data)
    assert text.read_text(tmp_path / "text", encoding) == TEXT


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEXT.encode("cp1252"), "", "pass its --encoding"),
        ("plain words".encode("utf-16-le"), "", "NUL characters"),
        (b"", "", "has 0 tokens"),
        (b"", "--encoding utf-9", "--encoding utf-9 is not known"),
        (b"", "--length 9", "Pass 8 or less"),
        (b"", "--steps 0", "--steps 0 is out of range"),
        (b"", "--setup int8", "--setup int8 is not known"),
        (None, "", "No such file"),
    ],
    ids=range(8),
)
def test_bad_input_gets_a_message(tiny, tmp_path, capsys, data, options, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        main([str(tmp_path / "text"), *arguments(tiny, tmp_path, *options.split())[1:]])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "setting"),
    [("truncation", tokenizers.Truncation(100)), ("padding", tokenizers.Padding(length=1000))],
)
def test_a_saved_tokenizers_settings_do_not_change_the_text(tiny, tmp_path, name, setting):
    saved = tokenizers.Tokenizer.from_file(str(tiny / model.TOKENIZER))
    setattr(saved, name, setting)
    saved.save(str(tmp_path / model.TOKENIZER))
    assert text.tokenize(TEXT, tmp_path / model.TOKENIZER).tolist() == list(range(1, 9)) * 60


@pytest.mark.parametrize(
    ("name", "implemented", "other"),
    [
        ("activation_function", "gelu_new", "relu"),
        ("activation_function", "gelu_pytorch_tanh", "gelu"),
        ("scale_attn_weights", True, False),
        ("scale_attn_by_inverse_layer_idx", False, True),
        ("tie_word_embeddings", True, False),
        ("add_cross_attention", False, True),
        ("pruned_heads", {}, {"0": [1]}),
    ],
)
def test_another_kind_of_gpt2_is_refused_by_name(tiny, tmp_path, name, implemented, other):
    config = json.loads((tiny / model.CONFIG).read_text())
    (tmp_path / model.CONFIG).write_text(json.dumps(config | {name: implemented}))
    assert model.read_config(tmp_path) == model.read_config(tiny)
    (tmp_path / model.CONFIG).write_text(json.dumps(config | {name: other}))
    with pytest.raises(ValueError, match=f"has {name}=.* does not implement"):
        model.read_config(tmp_path)


def test_each_epoch_shows_every_training_window_once():
    windows, held_out = text.split(np.arange(205), length=10, held_out=5)
    assert (windows[:, 1:].max(), held_out[:, 1:].min(), len(held_out)) == (180, 181, 2)
    seen = np.concatenate([text.batch(windows, n, size=4, seed=0) for n in range(9)])[:, 0]
    assert sorted(seen[:18]) == sorted(seen[18:]) == list(range(0, 180, 10))
    assert list(seen[:18]) != list(seen[18:])
