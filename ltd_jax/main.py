"""`python -m ltd_jax.main`, which is the same command as `ltd-jax`."""

from ltd_jax import cli

if __name__ == "__main__":
    cli.main()
