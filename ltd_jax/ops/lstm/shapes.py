"""The LSTM's array types and block sizes. A `4*width` axis holds the input, forget, cell and output gates."""

from jaxtyping import Array, Float

State = Float[Array, "batch width"]
StateSequence = Float[Array, "time batch width"]
Gates = Float[Array, "batch 4*width"]
GateSequence = Float[Array, "time batch 4*width"]
RecurrentKernel = Float[Array, "width 4*width"]
Bias = Float[Array, "1 4*width"]

NARROW_SEQUENCES_PER_BLOCK = 16
WIDE_SEQUENCES_PER_CLUSTER = 64  # The tensor cores' tile has this many rows.
WIDE_UNITS_PER_BLOCK = 64
