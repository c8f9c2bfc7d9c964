"""Checks that the installed pedalboard has all that the bridge wraps or relies on."""

import pkgutil

TESTED_VERSION = "0.9.26"

_ATTRIBUTES = {
    "pedalboard.PluginContainer": "process __call__ reset __getitem__ __len__ __contains__ __iter__ "
    "__setitem__ __delitem__ insert append remove",
    "pedalboard": "Pedalboard Chain Mix MP3Compressor VST3Plugin.reset",
    "pedalboard.io.AudioStream": "__enter__ __exit__ run plugins.fset",
    "pedalboard_native._internal": "AddLatency",
}


def check_pedalboard() -> None:
    """Raise RuntimeError if an attribute is gone."""
    for path in (f"{owner}.{name}" for owner, names in _ATTRIBUTES.items() for name in names.split()):
        try:
            pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            raise RuntimeError(
                f"diffbuf needs {path}, which this version of pedalboard lacks. "
                f"Update diffbuf, or run: pip install pedalboard=={TESTED_VERSION}"
            ) from None
