"""Metrics for TensorBoard."""

import io
import time
from typing import Any

from etils import epath

from ltd_jax.runtime import files


def write_metrics(directory: epath.Path, metrics: dict[str, Any]) -> None:
    """One small file per validation: it is intact after a kill, and a resumed run replaces it."""
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = event_pb2.Event(wall_time=time.time(), step=metrics["step"])
    for tag, value in metrics.items():
        if tag != "step" and value is not None:
            event.summary.value.add(tag=tag, simple_value=value)
    content = io.BytesIO()
    RecordWriter(content).write(event.SerializeToString())
    files.write_bytes(directory / f"events.out.tfevents.{metrics['step']:010d}", content.getvalue())
