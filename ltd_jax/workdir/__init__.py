"""A study's directory: its layout, its lock, and the files that each run stores. Imports no JAX."""
