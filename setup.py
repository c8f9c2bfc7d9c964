"""Builds the entry stub of the VST3 bridge. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildStub(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Name the stub so that nothing mistakes it for a Python module."""
        return f"{Path(*fullname.split('.'))}.vst3.so"


# Optional: without a compiler the install succeeds, and the effect runs outside native containers.
stub = Extension("diffbuf.plugin_bridge.vst3.entry", ["plugin_bridge/vst3/entry.c"], optional=True)
setup(ext_modules=[stub] if sys.platform == "linux" else [], cmdclass={"build_ext": BuildStub})
