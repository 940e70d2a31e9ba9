"""The MLP's array types and block size."""

from jaxtyping import Array, Float

Rows = Float[Array, "row width"]
Hidden = Float[Array, "row hidden"]
UpKernel = Float[Array, "width hidden"]
DownKernel = Float[Array, "hidden width"]

HOPPER_ROWS_PER_BLOCK = 128
