"""The batches of a folder as Ray tasks. Ray runs a task again if its worker or its machine dies."""

import logging
import os
import pkgutil
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from diffbuf.files.jobs.batch import GPU_BATCH_FILES, describe
from diffbuf.files.jobs.workers import Workers

RETRIES = 5
_START_API_SERVER = "ray._private.node.Node.start_api_server"


@contextmanager
def ray_workers(address: str, settings: dict[str, Any], jobs: int | None, probe: Path) -> Iterator[Workers]:
    """Join the cluster at ``address``, or start one for ``local``. Its workers must see ``probe``."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        # Read on import. Without it, Ray picks the interface that leads to a public DNS server.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ModuleNotFoundError as error:
        raise RuntimeError("--ray needs Ray. In diffbuf's folder, run: pip install '.[ray]'") from error

    settings = {"threads": 1, **settings}
    if Path(settings.get("model", "")).is_file():
        settings["model"] = str(Path(settings["model"]).absolute())
    on_terminate = signal.getsignal(signal.SIGTERM)
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == "local":
            with _without_api_server(ray.__version__):
                ray.init(
                    "local",
                    num_cpus=jobs and jobs * settings["threads"],
                    resources={"TPU": 0},  # finding a TPU asks a metadata address too
                    include_dashboard=False,
                    object_store_memory=2**27,  # only paths and messages travel
                    _node_ip_address="127.0.0.1",
                    **quiet,
                )
        else:
            ray.init(address, **quiet)
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler prints a stack trace
        needs, slots = plan(settings, ray.cluster_resources())
        # max_calls=0 keeps a GPU worker, and so its model, between tasks.
        task: Any = ray.remote(max_retries=RETRIES, max_calls=0, **needs)(_call)

        def submit(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
            future: Future[Any] = task.remote(probe, function, *arguments).future()
            return future

        description = f"{min(jobs or slots, slots)} Ray workers, each {submit(describe, settings).result()}"
        batch_files = GPU_BATCH_FILES if needs["num_gpus"] else 1
        yield Workers(submit, settings, batch_files, jobs or 2 * slots, description)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"Ray gave up: {str(error).splitlines()[0]} Run again to continue.") from error
    finally:
        ray.shutdown()


def _without_api_server(ray_version: str) -> AbstractContextManager[object]:
    """Even with usage reports and the dashboard off, Ray's API server asks cloud metadata addresses where
    it runs, and no setting stops that. Tasks do not need that server.
    """
    try:
        pkgutil.resolve_name(_START_API_SERVER)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"--ray local cannot keep Ray {ray_version} off the network, as that lacks {_START_API_SERVER}. "
            "In diffbuf's folder, run: pip install '.[ray]', or use --jobs without --ray."
        ) from error
    return mock.patch(_START_API_SERVER)


def plan(settings: dict[str, Any], resources: dict[str, float]) -> tuple[dict[str, Any], int]:
    """What one task needs, and how many fit in a cluster with these resources."""
    device, gpus = settings.get("device", "auto"), int(resources.get("GPU", 0))
    if device.startswith("cuda") and not gpus:
        raise RuntimeError("This Ray cluster has no GPU. Add one, or use --device cpu.")
    if device.startswith("cuda:"):
        raise ValueError("Ray gives each worker its GPU, so use --device cuda without a number.")
    on_gpu = bool(gpus) and device != "cpu"
    slots = int(resources.get("CPU", 0)) // max(settings["threads"], 1)
    if not slots:
        raise RuntimeError(f"This Ray cluster has no worker with {settings['threads']} CPU(s).")
    return {"num_cpus": settings["threads"], "num_gpus": int(on_gpu)}, min(slots, gpus) if on_gpu else slots


def _call(probe: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    # Otherwise a worker would fill a folder of the same name on its own disk, and report success.
    if not probe.exists():
        raise OSError(f"A Ray worker cannot see {probe.parent}. Use storage that all machines share.")
    return function(*arguments)
