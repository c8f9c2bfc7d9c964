"""The examples for servers, run as their readers would."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest
from file_support import read, run, save, voice
from support import REPOSITORY, snr_db
from websockets import ConnectionClosed
from websockets.sync.client import connect

from diffbuf.runtime import Enhancer

EXAMPLES = REPOSITORY / "examples"


def test_many_streams_equal_each_alone(tmp_path):
    shapes = [(1.0, 16000, 1), (0.3, 48000, 2), (0.7, 8000, 1)]
    sources = [save(tmp_path / f"{number}.wav", *shape) for number, shape in enumerate(shapes)]
    run(sys.executable, EXAMPLES / "many_streams.py", *sources, "-o", tmp_path / "out")
    enhancer = Enhancer("small")
    for number, (_, rate, channels) in enumerate(shapes):
        stream = enhancer.stream(rate, channels)
        alone = np.concatenate([stream.process(read(sources[number]).T), stream.flush()], axis=1)
        assert snr_db(alone.T, read(tmp_path / "out" / f"call-{number}.wav")) > 60


@contextmanager
def service(tmp_path, *options):
    """The server's address and process. It may import none of what a deployment leaves out."""
    python = os.environ.get("DIFFBUF_BARE_PYTHON", sys.executable)
    words = [python, "-X", "importtime", EXAMPLES / "websocket_service.py", "--port", 0, *options]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, (tmp_path / "log").read_text()[-2000:]
            yield line.split()[0], psutil.Process(process.pid)
        finally:
            process.terminate()
    lines = (tmp_path / "log").read_text().splitlines()
    assert not any("Traceback" in line for line in lines)
    imported = {line.split("|")[-1].strip() for line in lines}
    assert not imported & {"torch", "pedalboard", "soundfile", "click"}
    assert {name.split(".")[1] for name in imported if name.startswith("diffbuf.")} == {"runtime"}


def call(address, pcm, rate, block):
    with connect(f"{address}/?rate={rate}&channels={pcm.shape[1]}", proxy=None) as client:
        latency, answers = json.loads(client.recv())["latency_samples"], []
        for start in range(0, len(pcm), block):
            client.send(pcm[start : start + block].tobytes())
            answers.append(client.recv())
        client.send("end")
        answers.extend(client)
    return np.frombuffer(b"".join(answers), "<i2").reshape(-1, pcm.shape[1])[latency:]


def test_service_cleans_for_several_clients_at_once(tmp_path):
    shapes = [(16000, 1, 320), (48000, 2, 4800), (8000, 1, 77), (16000, 1, 16000)]
    calls = [((voice(1, rate, channels) * 32768).astype("<i2"), rate, n) for rate, channels, n in shapes]
    with service(tmp_path) as (address, _), ThreadPoolExecutor(len(calls)) as pool:
        answers = list(pool.map(lambda details: call(address, *details), calls))
    enhancer = Enhancer("small")
    for (pcm, rate, _), answer in zip(calls, answers, strict=True):
        assert snr_db(enhancer.enhance(pcm / 32768, rate), answer / 32768) > 55


def test_service_refuses_bad_clients_and_serves_the_next(identity_model, tmp_path):
    with service(tmp_path, "--model", identity_model, "--max-clients", 2) as (address, _):
        for query, message, code in [
            ("rate=1", b"", 1007),
            ("rate=fast", b"", 1007),
            ("channels=30", b"", 1007),
            ("", b"odd", 1007),
            ("", "hello", 1007),
            ("", bytes(2**17), 1009),
        ]:
            with (
                pytest.raises(ConnectionClosed) as closed,
                connect(f"{address}/?{query}", proxy=None) as client,
            ):
                client.recv()
                client.send(message)
                client.recv()
            assert closed.value.rcvd.code == code
        pcm = (voice() * 32768).astype("<i2")
        assert np.abs(call(address, pcm, 16000, 1000) - pcm).max() <= 1

        with ExitStack() as stack, pytest.raises(ConnectionClosed, match="full"):
            for _ in range(3):
                stack.enter_context(connect(address, proxy=None)).recv()


def test_client_that_never_reads_is_held_back(identity_model, tmp_path):
    with service(tmp_path, "--model", identity_model) as (address, server):
        pcm = (voice(2) * 32768).astype("<i2")
        call(address, pcm, 16000, len(pcm))
        usual = server.memory_info().rss
        with connect(address, proxy=None, max_queue=1, close_timeout=0) as greedy:
            sent = threading.Semaphore(0)

            def flood():
                with suppress(ConnectionClosed):
                    while True:
                        greedy.send(pcm.tobytes())
                        sent.release()

            threading.Thread(target=flood, daemon=True).start()
            messages = 0
            while sent.acquire(timeout=2):
                assert (messages := messages + 1) < 2000  # far more than the system's socket buffers hold
            assert server.memory_info().rss - usual < 30e6
            assert len(call(address, pcm, 16000, len(pcm))) == len(pcm)
            greedy.socket.shutdown(socket.SHUT_RDWR)
