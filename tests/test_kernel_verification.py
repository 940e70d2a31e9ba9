"""A fused kernel is used only after it has matched the portable implementation on the device."""

import logging
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_hopper import attend_by_reference

from ltd_jax.models import MODELS
from ltd_jax.ops import attention, selective_scan
from ltd_jax.ops.hopper import verification
from ltd_jax.ops.selective_scan import reference as scan_reference
from ltd_jax.runtime import devices

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need JAX 0.11")


@pytest.fixture(autouse=True)
def mock_h100(monkeypatch, tmp_path):
    """Reports an H100's compute capability, and starts with no cached verdicts."""
    original_cache_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    monkeypatch.setattr(verification, "verdicts", {})
    monkeypatch.setattr(devices, "get_compute_capability", lambda: 9.0)
    monkeypatch.setattr(logging.getLogger("ltd_jax"), "propagate", True)
    yield
    jax.config.update("jax_compilation_cache_dir", original_cache_directory)


def replace_kernel_module(monkeypatch, operation, module):
    monkeypatch.setitem(sys.modules, f"{operation.__name__}.hopper_kernel", module)


def raise_compile_error(qkv, head_count):
    raise NotImplementedError("no such instruction\nA long explanation.")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (attend_by_reference, None),
        (lambda qkv, head_count: 1.1 * attend_by_reference(qkv, head_count), "relative error of 0.1"),
        (
            lambda qkv, head_count: attend_by_reference(jax.lax.stop_gradient(qkv), head_count),
            "relative error of 1",
        ),
        (lambda qkv, head_count: jnp.nan * attend_by_reference(qkv, head_count), "relative error of nan"),
        (raise_compile_error, "failed with NotImplementedError: no such instruction."),
    ],
    ids=["correct", "wrong output", "wrong gradient", "nan", "compile error"],
)
def test_kernel_is_used_only_if_output_and_gradient_match(kernel, cause, monkeypatch, caplog):
    traced_shapes = []

    def record_call(qkv, head_count):
        traced_shapes.append(qkv.shape)
        return kernel(qkv, head_count)

    def trace_model():
        traced_shapes.clear()
        model, tokens = MODELS["transformer"](56, 64, 1, jnp.bfloat16), np.zeros((2, 7), np.int32)
        jax.eval_shape(lambda key: model.init(key, tokens), jax.random.key(0))
        return traced_shapes

    replace_kernel_module(monkeypatch, attention, SimpleNamespace(fused_attention=record_call))
    verification_calls = [(2, 8, 192)]
    model_calls = [] if cause else [(2, 8, 192)]
    assert trace_model() == verification_calls + model_calls
    messages = {record.getMessage() for record in caplog.records if record.name == verification.__name__}
    assert len(messages) == (1 if cause else 0)
    assert all(cause in message and "\n" not in message for message in messages)

    verification.verdicts.clear()  # A new process reads the verdict from the cache directory.
    assert trace_model() == model_calls


def test_each_shape_has_its_own_verdict(monkeypatch):
    def scan_correctly_at_length_3(x, *inputs):
        return scan_reference.selective_scan(x, *inputs) * (1 if x.shape[1] == 3 else 2)

    replace_kernel_module(monkeypatch, selective_scan, SimpleNamespace(fused_scan=scan_correctly_at_length_3))
    for seq_len, is_fused in [(3, True), (4, False)]:
        scan = selective_scan.select_implementation("auto", (1, seq_len, 128), 8, "float32")
        assert (scan is scan_correctly_at_length_3) == is_fused


def test_import_error_falls_back_to_portable_implementation(monkeypatch, caplog):
    replace_kernel_module(monkeypatch, selective_scan, None)
    scan = selective_scan.select_implementation("auto", (1, 3, 128), 8, "float32")
    assert scan in (selective_scan.sequential_scan, selective_scan.chunked_scan)
    assert "failed with ModuleNotFoundError" in caplog.text
