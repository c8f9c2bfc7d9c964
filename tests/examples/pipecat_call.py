"""Sends PCM from standard input through a real Pipecat pipeline with the example's filter.

The arguments are the rate, the channels and a JSON object of control frames, by the index of the 20 ms
frame that they precede. It runs in Pipecat's own environment, which has no pytest.
"""

import asyncio
import json
import sys
from pathlib import Path

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from diffbuf.runtime import Enhancer

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from pipecat_filter import DiffbufFilter


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("network use:", event, arguments, file=sys.stderr)
        raise PermissionError("This test must not use the network.")


class Caller(BaseInputTransport):
    """A transport without a connection, whose audio is pushed by hand."""

    def __init__(self, params):
        super().__init__(params)
        self.ready, self.passed_on = asyncio.Event(), asyncio.Queue()

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.ready.set()

    async def push_frame(self, frame, *arguments):
        await super().push_frame(frame, *arguments)
        if isinstance(frame, frames.InputAudioRawFrame):
            self.passed_on.put_nowait(frame.audio)
        elif isinstance(frame, Marker):
            self.passed_on.put_nowait(b"")


class Marker(frames.ControlFrame):
    """Follows a control frame, to show that the transport has handled it."""


async def main(rate, channels, controls):
    audio_filter = DiffbufFilter(Enhancer(latency_ms=48), channels)
    caller = Caller(
        TransportParams(audio_in_enabled=True, audio_in_channels=channels, audio_in_filter=audio_filter)
    )
    worker = PipelineWorker(
        Pipeline([caller]), params=PipelineParams(audio_in_sample_rate=rate), enable_rtvi=False
    )

    async def talk():
        await caller.ready.wait()
        for index, pcm in enumerate(iter(lambda: sys.stdin.buffer.read(2 * channels * rate // 50), b"")):
            if str(index) in controls:
                kind, value = controls[str(index)]
                await worker.queue_frames([getattr(frames, kind)(value), Marker()])
                await caller.passed_on.get()
            await caller.push_audio_frame(frames.InputAudioRawFrame(pcm, rate, channels))
            sys.stdout.buffer.write(await caller.passed_on.get())
        await worker.queue_frame(frames.EndFrame())

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), talk())


sys.addaudithook(refuse_network)
asyncio.run(main(*map(json.loads, sys.argv[1:])))
