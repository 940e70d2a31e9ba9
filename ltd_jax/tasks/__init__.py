"""The experiment's language, its tasks, and the deterministic generation of their examples.

A string has the form `padding 1 target 1 gap 2 answer 2`. The prompt ends at the first `2`; the completion is
the answer and the closing `2`. This package uses NumPy only.
"""
