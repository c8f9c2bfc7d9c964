"""Clean PCM for several clients over WebSocket. Needs diffbuf.runtime and websockets; no torch or pedalboard.

    python examples/websocket_service.py --port 8765

A client connects to ws://127.0.0.1:8765/?rate=48000&channels=1 and receives {"latency_samples": N}.
Each binary message of interleaved 16-bit little-endian PCM is answered by one of the same size, N
samples late. The text message "end" fetches the last N samples and closes the connection.

There is no authentication or encryption: keep it on loopback, or behind a proxy that has both.
"""

import argparse
import asyncio
import contextlib
import json
from urllib.parse import parse_qsl, urlsplit

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import ServerConnection, serve

from diffbuf.runtime import Enhancer

MAX_MESSAGE_BYTES = 2**16
MAX_QUEUED_MESSAGES = 4
MAX_CHANNELS = 2
TIMEOUT_S = 30


async def clean(enhancer: Enhancer, client: ServerConnection) -> None:
    query = dict(parse_qsl(urlsplit(client.request.path).query))
    rate, channels = int(query.get("rate", 16000)), int(query.get("channels", 1))
    if channels > MAX_CHANNELS:
        raise ValueError(f"This service takes at most {MAX_CHANNELS} channels.")
    stream = await asyncio.to_thread(enhancer.stream, rate, channels)
    await client.send(json.dumps({"latency_samples": stream.latency_samples}))

    # The next message is taken only once the answer has gone out. A client that sends too fast, or
    # does not read, fills the small queues and is then held back by TCP.
    while (message := await asyncio.wait_for(client.recv(), TIMEOUT_S)) != "end":
        if isinstance(message, str):
            raise ValueError('Send whole frames of 16-bit PCM, or the text "end".')
        cleaned = await asyncio.to_thread(stream.process_pcm16, message)
        await asyncio.wait_for(client.send(cleaned), TIMEOUT_S)
    await client.send(
        await asyncio.to_thread(stream.process_pcm16, bytes(2 * channels * stream.latency_samples))
    )


async def main(model: str, host: str, port: int, max_clients: int) -> None:
    enhancer = Enhancer(model)  # loaded once; each client gets a stream of its own
    seats = asyncio.Semaphore(max_clients)

    async def handle(client: ServerConnection) -> None:
        if seats.locked():
            await client.close(CloseCode.TRY_AGAIN_LATER, "The service is full.")
            return
        try:
            async with seats:
                await clean(enhancer, client)
        except ValueError as error:
            await client.close(CloseCode.INVALID_DATA, ascii(str(error))[1:-1][:120])
        except (TimeoutError, ConnectionClosed):
            client.transport.abort()

    async with serve(
        handle, host, port, max_size=MAX_MESSAGE_BYTES, max_queue=MAX_QUEUED_MESSAGES, compression=None
    ) as server:
        print(f"ws://{host}:{server.sockets[0].getsockname()[1]} serves {enhancer.describe()}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="small")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one")
    parser.add_argument("--max-clients", type=int, default=8)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(**vars(parser.parse_args())))
