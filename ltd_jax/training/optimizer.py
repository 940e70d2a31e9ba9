"""The optimizers, on one run's flat parameters: AdamW, and SOAP and Muon, which both extend it."""

import math

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.tasks.vocabulary import VOCAB_SIZE
from ltd_jax.training import soap
from ltd_jax.training.soap import FlatVector
from ltd_jax.training.train_state import OptimizerState, TrainState

_ADAM_BETAS = {"adamw": (0.9, 0.98), "muon": (0.9, 0.98), "soap": (0.95, 0.99)}
_MUON_UPDATE_RMS = 0.2  # About that of Adam's updates, so that one learning rate suits both.


def create_train_state(optimizer: str, model: FlatModel, flat_params: FlatParams) -> TrainState:
    """One run's state before its first step."""
    opt_state = OptimizerState(np.zeros_like(flat_params), np.zeros_like(flat_params))
    if optimizer == "soap" and model.matrix_names:
        eigenbases = soap.get_preconditioner(model).create_eigenbases()
        opt_state = opt_state._replace(statistics=np.zeros_like(eigenbases), eigenbases=eigenbases)
    return TrainState(flat_params, opt_state)


def apply_gradient(
    optimizer: str,
    model: FlatModel,
    state: TrainState,
    gradient: FlatVector,
    step: Int[Array, ""],
    learning_rate: Float[Array, ""],
    weight_decay: Float[Array, ""],
) -> TrainState:
    """Take the optimizer's step number `step`, counted from 0, with decoupled weight decay."""
    if state.opt_state.eigenbases is not None:
        updates, opt_state = _scale_by_soap(model, state.opt_state, gradient, step)
    elif optimizer == "muon":
        updates, opt_state = _scale_by_muon(model, state.opt_state, gradient, step)
    else:
        opt_state = _share_complex_moments(optimizer, model, state.opt_state, gradient)
        updates, opt_state = _scale_by_adam(optimizer, opt_state, gradient, step)
    updates += weight_decay * model.get_weight_decay_mask() * state.flat_params
    return TrainState(state.flat_params + -learning_rate * updates, opt_state)


def refresh_eigenbases(model: FlatModel, state: TrainState) -> TrainState:
    """SOAP's expensive update, due after every `soap.REFRESH_INTERVAL` steps."""
    first_moment, second_moment, statistics, eigenbases = state.opt_state
    eigenbases, first_moment, second_moment = soap.get_preconditioner(model).refresh_eigenbases(
        statistics, eigenbases, first_moment, second_moment
    )
    return state._replace(opt_state=OptimizerState(first_moment, second_moment, statistics, eigenbases))


def _scale_by_adam(
    optimizer: str, opt_state: OptimizerState, gradient: FlatVector, step: Int[Array, ""]
) -> tuple[FlatVector, OptimizerState]:
    adam_state = optax.ScaleByAdamState(step, opt_state.first_moment, opt_state.second_moment)
    updates, adam_state = optax.scale_by_adam(*_ADAM_BETAS[optimizer]).update(gradient, adam_state)
    return updates, opt_state._replace(first_moment=adam_state.mu, second_moment=adam_state.nu)


def _share_complex_moments(
    optimizer: str, model: FlatModel, opt_state: OptimizerState, gradient: FlatVector
) -> OptimizerState:
    """Adam averages a complex gradient's squared modulus, so add to each part's moment the other's square."""
    if not any(spec.is_complex for spec in model.variable_specs.values()):
        return opt_state
    swapped_parts = {
        name: parts[::-1] if model.variable_specs[name].is_complex else jnp.zeros_like(parts)
        for name, parts in model.unflatten_params(gradient).items()
    }
    beta2 = _ADAM_BETAS[optimizer][1]  # Adam's update multiplies the moment by this next.
    increment = (1 - beta2) / beta2 * model.flatten_params(swapped_parts) ** 2
    return opt_state._replace(second_moment=opt_state.second_moment + increment)


def _scale_by_soap(
    model: FlatModel, opt_state: OptimizerState, gradient: FlatVector, step: Int[Array, ""]
) -> tuple[FlatVector, OptimizerState]:
    """Adam in each matrix's eigenbases."""
    preconditioner = soap.get_preconditioner(model)
    opt_state = opt_state._replace(
        statistics=preconditioner.update_statistics(opt_state.statistics, gradient)
    )
    rotated_gradient = preconditioner.rotate(opt_state.eigenbases, gradient)
    updates, opt_state = _scale_by_adam("soap", opt_state, rotated_gradient, step)
    return preconditioner.unrotate(opt_state.eigenbases, updates), opt_state


def _scale_by_muon(
    model: FlatModel, opt_state: OptimizerState, gradient: FlatVector, step: Int[Array, ""]
) -> tuple[FlatVector, OptimizerState]:
    """Muon on the hidden matrices, and Adam on the rest."""
    adam_updates, adam_state = _scale_by_adam("muon", opt_state, gradient, step)
    if not (dimensions := _get_hidden_dimensions(model)):
        return adam_updates, adam_state
    gradients, momenta = (
        {name: value for name, value in model.unflatten_params(vector).items() if name in dimensions}
        for vector in (gradient, opt_state.first_moment)
    )
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=dimensions)
    muon_updates, muon_state = muon.update(gradients, muon.init(gradients)._replace(count=step, mu=momenta))
    for name, (input_axes, output_axis) in dimensions.items():
        shape = model.shapes[name]
        max_side = max(math.prod(shape[axis] for axis in input_axes), shape[output_axis])
        muon_updates[name] = _MUON_UPDATE_RMS * jnp.sqrt(max_side) * muon_updates[name]
    first_moment = model.flatten_params(model.unflatten_params(adam_state.first_moment) | muon_state.mu)
    updates = model.flatten_params(model.unflatten_params(adam_updates) | muon_updates)
    return updates, adam_state._replace(first_moment=first_moment)


def _get_hidden_dimensions(model: FlatModel) -> dict[str, optax.contrib.MuonDimensionNumbers]:
    """The input and output axes of each real matrix that is not an embedding, convolution or output head."""
    dimensions = {}
    for name in model.matrix_names:
        spec = model.variable_specs[name]
        *input_axes, output_axis = spec.stored_matrix_axes
        is_excluded = (
            "embed" in name.lower() or "conv" in name.lower() or spec.stored_shape[output_axis] == VOCAB_SIZE
        )
        if spec.is_real and not is_excluded:
            dimensions[name] = optax.contrib.MuonDimensionNumbers(tuple(input_axes), output_axis)
    return dimensions
