"""Summaries of finished runs. No module in this package imports JAX.

The entry points are `results` (`Results` and results.csv) and `page` (the HTML report). Each layer below
them imports only from later ones: `rendering` (bytes and text), `content` (what is shown), `statistics`
(numbers), and the shared modules `trivial_rules`, `nonfinite`, `wilson`, `paper` and `formatting`.
"""
