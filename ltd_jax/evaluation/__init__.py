"""Scores trained models and external predictions. Nothing here trains a model."""
