"""Cleans recordings and videos on disk."""

from diffbuf.files.jobs.file import enhance_file

__all__ = ["enhance_file"]
