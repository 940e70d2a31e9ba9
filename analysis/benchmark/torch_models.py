"""The paper's five models, built from PyTorch's fused layers and loaded with JAX parameters.

Each `convert_params` maps transposed JAX parameters, keyed by path, to entries of a PyTorch state dict.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

_HEAD_COUNT = 4
_MAX_SEQ_LEN = 512

Tokens = Int[Tensor, "batch seq_len"]
Activations = Float[Tensor, "batch seq_len width"]
Logits = Float[Tensor, "batch seq_len vocab"]
TensorDict = dict[str, Tensor]


class Lstm(nn.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, has_attention: bool) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.lstm, self.has_attention = nn.LSTM(width, width, layers), has_attention
        # The second bias is redundant, and the JAX model has none.
        for layer in range(layers):
            getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False)
        if has_attention:
            self.query, self.combine = nn.Linear(width, width, False), nn.Linear(2 * width, width, False)

    def forward(self, tokens: Tokens) -> Logits:
        x = self.lstm(self.embedding(tokens.T))[0].transpose(0, 1).contiguous()
        if self.has_attention:
            hidden_states = x[:, None]
            context = functional.scaled_dot_product_attention(
                self.query(hidden_states), hidden_states, hidden_states, is_causal=True
            )
            x = torch.tanh(self.combine(torch.cat([x, context[:, 0]], dim=-1)))
        return self.head(x)

    def convert_params(self, jax_params: TensorDict) -> TensorDict:
        state_dict = {
            f"{name}.weight": jax_params[f"{name}/kernel"]
            for name in ("query", "combine")
            if self.has_attention
        }
        for layer in range(self.lstm.num_layers):
            bias = jax_params[f"recurrence_{layer}/bias"]
            state_dict |= {
                f"lstm.weight_ih_l{layer}": jax_params[f"input_{layer}/kernel"],
                f"lstm.weight_hh_l{layer}": jax_params[f"recurrence_{layer}/kernel"],
                f"lstm.bias_ih_l{layer}": bias,
                f"lstm.bias_hh_l{layer}": torch.zeros_like(bias),
            }
        return state_dict


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mixer_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.output = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Activations) -> Activations:
        heads = self.qkv(self.mixer_norm(x)).unflatten(-1, (3 * _HEAD_COUNT, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attention_output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(attention_output.transpose(1, 2).flatten(2))
        return x + self.down(functional.relu(self.up(self.mlp_norm(x))))

    def convert_params(self, jax_params: TensorDict, layer: int) -> TensorDict:
        mixer, mlp = f"mixer_{layer}", f"mlp_{layer}"
        return {
            "mixer_norm.weight": jax_params[f"{mixer}_norm/gain"],
            "qkv.weight": torch.cat(
                [jax_params[f"{mixer}/{name}/kernel"] for name in ("query", "key", "value")]
            ),
            "output.weight": jax_params[f"{mixer}/output/kernel"],
            "mlp_norm.weight": jax_params[f"{mlp}_norm/gain"],
            "up.weight": jax_params[f"{mlp}/up/kernel"],
            "down.weight": jax_params[f"{mlp}/down/kernel"],
        }


def select_mamba_library(platform: str) -> str:
    """Return "mamba_ssm" if it is installed and `platform` is "gpu", otherwise "mambapy"."""
    return "mamba_ssm" if platform == "gpu" and importlib.util.find_spec("mamba_ssm") else "mambapy"


class MambaBlock(nn.Module):
    def __init__(self, width: int, library: str) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        if library == "mamba_ssm":
            import mamba_ssm

            self.mixer = mamba_ssm.Mamba(width)
        else:
            from mambapy import mamba

            self.mixer = mamba.MambaBlock(mamba.MambaConfig(width, n_layers=1))

    def forward(self, x: Activations) -> Activations:
        return x + self.mixer(self.norm(x))

    def convert_params(self, jax_params: TensorDict, layer: int) -> TensorDict:
        mixer = f"mixer_{layer}"
        return {
            "norm.weight": jax_params[f"{mixer}_norm/gain"],
            "mixer.in_proj.weight": torch.cat(
                [jax_params[f"{mixer}/{name}/kernel"] for name in ("input", "gate")]
            ),
            "mixer.conv1d.weight": jax_params[f"{mixer}/conv_kernel"][:, None],
            "mixer.conv1d.bias": jax_params[f"{mixer}/conv_bias"],
            "mixer.x_proj.weight": jax_params[f"{mixer}/selection/kernel"],
            "mixer.dt_proj.weight": jax_params[f"{mixer}/delta/kernel"],
            "mixer.dt_proj.bias": jax_params[f"{mixer}/delta_bias"],
            "mixer.A_log": jax_params[f"{mixer}/A_log"],
            "mixer.D": jax_params[f"{mixer}/D"],
            "mixer.out_proj.weight": jax_params[f"{mixer}/output/kernel"],
        }


class BlockStack(nn.Module):
    positions: Float[Tensor, "seq_len width"] | None

    def __init__(
        self, vocab_size: int, width: int, blocks: list[Any], norm: nn.Module, has_positions: bool
    ) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.blocks: Any = nn.Sequential(*blocks)
        self.head_norm = norm
        angles = torch.outer(torch.arange(_MAX_SEQ_LEN), 10_000 ** (-torch.arange(0, width, 2) / width))
        position_table = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.register_buffer("positions", position_table if has_positions else None, persistent=False)

    def forward(self, tokens: Tokens) -> Logits:
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions[: tokens.shape[1]]
        return self.head(self.head_norm(self.blocks(x)))

    def convert_params(self, jax_params: TensorDict) -> TensorDict:
        state_dict = {"head_norm.weight": jax_params["head_norm/gain"]}
        for layer, block in enumerate(self.blocks):
            state_dict |= {
                f"blocks.{layer}.{name}": weight
                for name, weight in block.convert_params(jax_params, layer).items()
            }
        return state_dict


class Twin(nn.Module):
    """The PyTorch equivalent of the JAX model `architecture`. It follows ltd-jax's model protocol."""

    no_decay = ("A_log",)

    def __init__(
        self, vocab_size: int, width: int, layers: int, architecture: str, platform: str = "cpu"
    ) -> None:
        super().__init__()
        self.model: Lstm | BlockStack
        if architecture.startswith("lstm"):
            self.model = Lstm(vocab_size, width, layers, has_attention=architecture == "lstm_attention")
        elif architecture.startswith("transformer"):
            blocks: list[Any] = [TransformerBlock(width) for _ in range(layers)]
            norm = nn.LayerNorm(width, bias=False)
            self.model = BlockStack(vocab_size, width, blocks, norm, architecture == "transformer")
        else:
            blocks = [MambaBlock(width, select_mamba_library(platform)) for _ in range(layers)]
            self.model = BlockStack(
                vocab_size, width, blocks, nn.RMSNorm(width, eps=1e-5), has_positions=False
            )

    def forward(self, tokens: Tokens) -> Logits:
        return self.model(tokens)


def build_torch_model(name: str, layers: int, params: Mapping[str, Any], platform: str = "cpu") -> Twin:
    """Return the PyTorch equivalent of the JAX model `name`, loaded with `params` (keyed by path)."""
    twin = Twin(*params["embedding"].shape, layers, name, platform)
    # PyTorch stores a matrix as (outputs, inputs).
    jax_params = {key: torch.tensor(np.asarray(weight).T) for key, weight in params.items()}
    shared_state_dict = {
        "embedding.weight": jax_params["embedding"].T,
        "head.weight": jax_params["head/kernel"],
        "head.bias": jax_params["head/bias"],
    }
    twin.model.load_state_dict(shared_state_dict | twin.model.convert_params(jax_params))
    return twin
