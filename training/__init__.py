"""Trains and fine-tunes networks."""
