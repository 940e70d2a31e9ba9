"""Converts report content to HTML, PNG, PDF, LaTeX, CSV and terminal text."""
