"""The models' operations, as pure functions of arrays.

An operation with several implementations is a package with these modules:

- `reference`: the naive definition, against which the tests check every implementation.
- `shapes`: the array types, and the block sizes that both the dispatcher and a kernel need.
- One module per fast path. Only those named `hopper_*` import Pallas.
- `__init__`: the public functions, which select an implementation while they are traced. It imports a
  `hopper_*` module only inside a function, because Pallas is slow to import and its API is unstable.

`mlp` is the smallest example. As in `jax.nn`, an operation is named after what it computes. In a backward
pass, `d_x` is the gradient of the loss with respect to `x`.
"""
