"""The Diffusion Buffer as a pedalboard effect, and live audio through any chain."""

from diffbuf.plugin_bridge.chain import Chain
from diffbuf.plugin_bridge.effect import DiffusionBuffer
from diffbuf.plugin_bridge.live.devices import list_devices
from diffbuf.plugin_bridge.live.relay import LiveStatus
from diffbuf.plugin_bridge.live.run import Live

__all__ = ["Chain", "DiffusionBuffer", "Live", "LiveStatus", "list_devices"]
