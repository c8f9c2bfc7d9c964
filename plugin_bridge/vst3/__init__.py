"""Puts Python code into pedalboard's native containers, as a VST3 plug-in."""
