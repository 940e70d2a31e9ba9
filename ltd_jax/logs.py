"""Logging to standard error, above the progress bar if there is one."""

import logging
import sys
import threading


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def use_thread_lock() -> None:
    """Replace tqdm's lock, a process-shared semaphore that Python reports as leaked after `os._exit`."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def configure_logging() -> None:
    """Idempotent. `logging.getLogger("ltd_jax").setLevel(...)` changes the verbosity."""
    logger = logging.getLogger("ltd_jax")
    if not any(isinstance(handler, _TqdmHandler) for handler in logger.handlers):
        logger.addHandler(_TqdmHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
