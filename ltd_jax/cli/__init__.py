"""The `ltd-jax` command."""

from ltd_jax.cli.commands import main

__all__ = ["main"]
