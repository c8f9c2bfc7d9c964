"""Cleans files and folders, on this machine or on a cluster."""
