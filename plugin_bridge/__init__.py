"""The Diffusion Buffer as a pedalboard effect, and live audio through any chain."""

from diffbuf.plugin_bridge.chain import Chain
from diffbuf.plugin_bridge.effect import DiffusionBuffer
from diffbuf.plugin_bridge.live.devices import list_devices
from diffbuf.plugin_bridge.live.run import Live
from diffbuf.plugin_bridge.live.status import LiveStatus

__all__ = ["Chain", "DiffusionBuffer", "Live", "LiveStatus", "list_devices"]
