"""From a text file to windows of tokens."""

import unicodedata
from pathlib import Path

import numpy as np
import tokenizers


def read_text(path: Path, encoding: str = "utf-8") -> str:
    remedy = "Save it as UTF-8, or pass its --encoding, such as utf-16 or cp1252."
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}). {remedy}") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not known. {remedy}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not {encoding} text: it holds NUL characters. {remedy}")
    # GPT-2 has tokens for accented letters, but none for a letter and a separate accent.
    return unicodedata.normalize("NFC", text)


def tokenize(text: str, tokenizer: Path) -> np.ndarray:
    encoder = tokenizers.Tokenizer.from_file(str(tokenizer))
    # The file keeps the settings that it was last used with.
    encoder.truncation = encoder.padding = None
    return np.array(encoder.compile().encode(text).ids, np.int32)


def split(tokens: np.ndarray, length: int, held_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts windows that each predict ``length`` tokens, and holds out the last ones.

    These are ``held_out`` windows, but no more than a tenth of the text, and at least one.
    """
    if len(tokens) <= 2 * length:
        raise ValueError(
            f"The text has {len(tokens)} tokens, and one window each for training and for the "
            f"held-out loss takes {2 * length + 1}. Pass a longer text, or a smaller --length."
        )
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
    held_out = max(1, min(held_out, len(windows) // 10))
    return windows[:-held_out], windows[-held_out:]


def batch(windows: np.ndarray, number: int, size: int, seed: int) -> np.ndarray:
    """Returns batch ``number`` of a run that shuffles once an epoch. There is no state to save."""
    epochs, places = np.divmod(np.arange(number * size, (number + 1) * size), len(windows))
    orders = {e: np.random.default_rng([seed, e]).permutation(len(windows)) for e in set(epochs)}
    return windows[[orders[e][place] for e, place in zip(epochs, places, strict=True)]]
