"""``diffbuf live``: clean a microphone as you speak."""

import contextlib
import math
import signal
import sys
from typing import Any

import click

from diffbuf.cli.options import enhancer_options


def _device(context: click.Context, option: click.Parameter, value: str | None) -> int | str | None:
    return int(value) if value is not None and value.isdecimal() else value


@click.command()
@click.option("--list-devices", "listing", is_flag=True, help="Show the audio devices and exit.")
@click.option("-i", "--input-device", callback=_device, metavar="NUMBER|NAME", help="The microphone.")
@click.option("-o", "--output-device", callback=_device, metavar="NUMBER|NAME", help="The headphones.")
@click.option(
    "--virtual-mic",
    is_flag=False,
    flag_value="diffbuf",
    metavar="[NAME]",
    help="Offer the result to other programs as a microphone, named diffbuf by default. "
    "Needs PulseAudio or PipeWire.",
)
@click.option(
    "--sample-rate", type=click.IntRange(1), help="Of both devices. Default: 48000 if they take it."
)
@click.option("--channels", type=click.IntRange(1), default=1, help="Of both devices. Default: 1.")
@click.option(
    "--buffer-ms", type=float, help="Fix the time allowed for processing. Default: as little as works."
)
@click.option("--seconds", type=click.FloatRange(0), default=math.inf, help="Stop after this long.")
@enhancer_options
def live(listing: bool, seconds: float, settings: dict[str, Any], **route: Any) -> None:
    """Clean a microphone live, until Ctrl-C.

    The result goes to the headphones, or with --virtual-mic to other programs. The default model
    is live at 48 ms, or base if --latency-ms is above 80 or frames are given.
    """
    from diffbuf.plugin_bridge import DiffusionBuffer, Live, list_devices

    if listing:
        click.echo(list_devices())
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    effect = DiffusionBuffer(**settings)
    # A terminal gets one line that keeps changing, and a log a line every few seconds.
    interval, ending = (0.2, "\r") if sys.stderr.isatty() else (5.0, "\n")
    with Live(effect, **route) as run, contextlib.suppress(KeyboardInterrupt):
        click.echo(f"{effect.enhancer.describe()}\n{run.describe()}. Ctrl-C stops.", err=True)
        if route["virtual_mic"] is None:
            click.echo("Wear headphones: a loudspeaker feeds back into the microphone.", err=True)
        try:
            while (left := seconds - run.status.seconds) > 0:
                click.echo(f"{run.wait(min(interval, max(left, 0.1)))}{ending}", nl=False, err=True)
        finally:
            click.echo(err=True, nl=ending == "\r")
    status = run.status
    click.echo(f"Stopped after {status.seconds:.0f} s with {status.dropouts} dropout(s).", err=True)
    if status.dropouts:
        click.echo("For fewer, close busy programs or give a generous --buffer-ms, such as 200.", err=True)
