"""``diffbuf info``"""

import math

import click


@click.command()
@click.option(
    "--model", default="base", metavar="NAME|FILE", help="base (the default), small, live, or an .onnx file."
)
def info(model: str) -> None:
    """Show a model's settings and latency choices, and diagnose CUDA."""
    from importlib.metadata import version

    from diffbuf.runtime import settings
    from diffbuf.runtime.backends import cuda_setup, devices
    from diffbuf.runtime.backends.cpu import cores
    from diffbuf.runtime.model_file import ModelFile

    file = ModelFile(model)
    config, defaults = file.config, file.config.defaults
    click.echo(f"diffbuf {version('diffbuf')}\n\nModel: {file.path} ({file.parameters:,} parameters)")
    click.echo(f"{config.describe()}\nSampling noise: {defaults.noise_scale:g}")
    click.echo(f"Attenuation limit in dB: {defaults.max_attenuation_db}\n")
    click.echo("--latency-ms  --frames-per-step  --lookahead-frames")
    for m, d in settings.latency_choices(config):
        default = "  (default)" * ((m, d) == (defaults.frames_per_step, defaults.lookahead_frames))
        click.echo(f"{math.ceil(settings.latency_ms(config, m, d)):12}  {m:17}  {d:18}{default}")

    problem = found.advice if (found := cuda_setup.cuda_problem()) else None
    click.echo(f"\n{cuda_setup.describe_providers()}\nCPU cores: {cores()}\nCUDA: {problem or 'works'}")
    click.echo(f"--device auto picks: {'cpu' if problem else 'cuda:0'}")
    click.echo(f"Bundled models on the CPU: {'int8' if devices.int8_is_faster() else 'fp32'}")
    if (advice := cuda_setup.double_install()) and advice != problem:
        click.echo(f"Problem: {advice}")
