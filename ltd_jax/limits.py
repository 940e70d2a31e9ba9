"""The largest accepted inputs, which `docs/promises.md` lists, and the range checks."""

import numbers
from typing import Any

from ltd_jax.errors import UserError

MAX_LENGTH = 1_024
MAX_ANSWER_LENGTH = 8_192
MAX_GAP = 65_536  # Also the limit of the padding.
MAX_EXAMPLE_COUNT = 20_000_000
MAX_DATA_TOKENS = 2_000_000_000  # Examples times the longest sequence: the bytes of one task's data.
MAX_GRID_CELLS = 10_000
MAX_WIDTH = 16_384
MAX_LAYERS = 128
MAX_PARAM_COUNT = 2_000_000_000
MAX_STEPS = 20_000_000
MAX_BATCH_SIZE = 65_536
MAX_BUCKETS = 32
MAX_RUN_COUNT = 10_000
MAX_FILE_BYTES = 1 << 30


def check_limit(description: str, value: float, limit: int, fix: str = "Use a smaller value.") -> None:
    """Raise a UserError that ends with `fix` if the quantity `description` exceeds `limit`."""
    if value > limit:
        raise UserError(f"{description} is {value:,}, past the limit of {limit:,}. {fix}")


def check_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Convert `value`, which may be an integral float such as 1e4, to an int.

    Raises:
        UserError: `value` is a bool, is not integral, or is outside [`minimum`, `maximum`].
    """
    if is_number(value) and value % 1 == 0 and minimum <= value <= (value if maximum is None else maximum):
        return int(value)
    bounds = f"of {minimum:,} or more" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise UserError(f"{name} is {value!r:.80}. It must be an integer {bounds}.")


def is_number(value: Any) -> bool:
    """Whether `value` is a real number of Python or NumPy. A bool is not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
