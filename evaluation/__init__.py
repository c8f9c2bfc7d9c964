"""Scores models and other tools on recordings."""
