"""Dividing a device's memory among the groups that train on it concurrently."""

import contextlib
import threading
from collections.abc import Iterator


class MemoryBudget:
    def __init__(self) -> None:
        self._reserved_bytes, self._condition = 0, threading.Condition()

    @contextlib.contextmanager
    def reserve_bytes(self, required_bytes: int, capacity_bytes: int) -> Iterator[None]:
        """Block until `required_bytes` fit within `capacity_bytes` or nothing is reserved, and hold them."""
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + required_bytes <= capacity_bytes
            )
            self._reserved_bytes += required_bytes
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= required_bytes
                self._condition.notify_all()
