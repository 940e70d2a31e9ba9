"""Token ids, and conversion between text and tokens.

Letters are numbered in code point order, so sorting tokens sorts letters.
"""

import string
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt8

PAD, START, MARKER_1, MARKER_2 = range(4)
FIRST_UPPERCASE = 4
CASE_OFFSET = 26
FIRST_LOWERCASE = FIRST_UPPERCASE + CASE_OFFSET
VOCAB_SIZE = FIRST_LOWERCASE + CASE_OFFSET

Tokens = UInt8[np.ndarray, "count seq_len"]
Counts = Int[np.ndarray, " count"]
Letters = UInt8[np.ndarray, " alphabet_size"]

# A model may emit PAD or START, which have no character and decode to "?".
_CODE_POINT_BY_TOKEN = np.frombuffer(
    f"??12{string.ascii_uppercase}{string.ascii_lowercase}".encode(), np.uint8
)
_TOKEN_BY_CODE_POINT = np.zeros(256, np.uint8)
_TOKEN_BY_CODE_POINT[_CODE_POINT_BY_TOKEN[MARKER_1:]] = np.arange(MARKER_1, VOCAB_SIZE)


def get_alphabet(alphabet_size: int) -> Letters:
    """The tokens of the first `alphabet_size / 2` letters, in uppercase and then in lowercase."""
    offsets = np.arange(alphabet_size // 2, dtype=np.uint8)
    return np.concatenate([offsets + FIRST_UPPERCASE, offsets + FIRST_LOWERCASE])


def encode_texts(texts: Sequence[str]) -> Tokens:
    """Encode each text as a row, right-padded with PAD. A character outside the vocabulary becomes PAD."""
    lengths = np.fromiter(map(len, texts), np.int32, len(texts))
    tokens = np.zeros((len(texts), lengths.max(initial=0)), np.uint8)
    code_points = np.frombuffer("".join(texts).encode("ascii", "replace"), np.uint8)
    tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = _TOKEN_BY_CODE_POINT[code_points]
    return tokens


def decode_tokens(tokens: UInt8[np.ndarray, " seq_len"]) -> str:
    """Decode one row of tokens. PAD and START become "?"."""
    return _CODE_POINT_BY_TOKEN[tokens].tobytes().decode()


def pad_tokens(tokens: Tokens, seq_len: int) -> Tokens:
    """Copy `tokens` into exactly `seq_len` columns, by right-padding with PAD or by truncating."""
    padded = np.zeros((len(tokens), seq_len), np.uint8)
    padded[:, : tokens.shape[1]] = tokens[:, :seq_len]
    return padded
