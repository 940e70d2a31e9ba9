"""The selective scan's array types and block size.

`inner` is the Mamba block's channel axis, and `state` the state axis of each channel. In a state, `inner` is
last because it is the longer axis, which vectorizes better.
"""

from jaxtyping import Array, Float

Channels = Float[Array, "batch time inner"]  # x, delta and y.
Selection = Float[Array, "batch time state"]  # b and c.
DecayRates = Float[Array, "state inner"]  # a, which is negative.
State = Float[Array, "batch state inner"]

HOPPER_CHANNELS_PER_BLOCK = 128
