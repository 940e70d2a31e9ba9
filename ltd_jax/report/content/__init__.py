"""Builds the sentences, tables and charts of a report, independently of any output format."""
