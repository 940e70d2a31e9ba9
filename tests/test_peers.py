"""The built-in models against PyTorch's LSTM and attention, and mambapy's block, with equal parameters."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from ltd_jax.models import MODELS

torch = pytest.importorskip("torch")
pytest.importorskip("mambapy")

from analysis.benchmark.torch_models import build_torch_model  # noqa: E402


@pytest.mark.parametrize("name", ["lstm_attention", "transformer", "mamba"])
def test_logits_and_gradients_match_pytorch(name):
    rng, model = np.random.default_rng(0), MODELS[name](vocab_size=56, width=24, layers=2)
    tokens, d_logits = rng.integers(56, size=(3, 13)), rng.standard_normal((3, 13, 56), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    variables = jax.tree.map(lambda leaf: 0.3 * rng.standard_normal(leaf.shape, np.float32), shapes)

    @jax.jit
    def compute_logits_and_gradients(variables):
        logits, pullback = jax.vjp(lambda variables: model.apply(variables, tokens), variables)
        return logits, *pullback(d_logits)

    def convert_to_torch(variables):
        return build_torch_model(name, model.layers, flatten_dict(variables["params"], sep="/"))

    logits, gradients = compute_logits_and_gradients(variables)
    torch_model = convert_to_torch(variables)
    torch_logits = torch_model(torch.tensor(tokens))
    torch_logits.backward(torch.tensor(d_logits))
    np.testing.assert_allclose(torch_logits.detach(), logits, atol=2e-5)

    torch_params = {path: param for path, param in torch_model.named_parameters() if param.requires_grad}
    assert sum(map(torch.numel, torch_params.values())) == sum(leaf.size for leaf in jax.tree.leaves(shapes))
    # Loading the JAX gradients as parameters converts them to PyTorch's layout.
    converted_gradients = convert_to_torch(gradients)
    for path, param in torch_params.items():
        gradient = converted_gradients.get_parameter(path).detach().numpy()
        np.testing.assert_allclose(param.grad, gradient, atol=1e-4 * np.abs(gradient).max(), err_msg=path)
