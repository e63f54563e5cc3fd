"""The load generator. It runs as a script in a process of its own, and imports nothing of ours.

Each line of stdin is a job, and gets a line of stdout. It connects to loopback only.
"""

import asyncio
import json
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens":(\d+)')
_ERROR = re.compile(rb'"error":\{')
_PATIENCE_SECONDS = 600
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def _run(port: int, connections: int, requests: list[dict[str, Any]]) -> dict[str, Any]:
    results: list[dict[str, Any]] = []
    pending = iter(requests)
    start = time.perf_counter()
    await asyncio.gather(*(_work(port, pending, results) for _ in range(connections)))
    return {"seconds": time.perf_counter() - start, "results": results}


async def _work(port: int, pending: Iterator[dict[str, Any]], results: list[Any]) -> None:
    """A request with `drop_after` is given up after that share of the last answer's time, or at
    its first chunk. So some are dropped in the queue, and some while they run."""
    connection = None
    usual = 0.0
    for request in pending:
        connection = connection or await asyncio.open_connection("127.0.0.1", port)
        patience = request["drop_after"] * usual if "drop_after" in request else _PATIENCE_SECONDS
        start = time.perf_counter()
        try:
            async with asyncio.timeout(patience):
                result = await _exchange(connection, request)
        except TimeoutError:
            result = {"status": "dropped" if "drop_after" in request else "timed out"}
        results.append(result | {"expected": request.get("expected", 200)})
        if result["status"] == 200:
            usual = time.perf_counter() - start
        elif isinstance(result["status"], str):
            connection[1].transport.abort()
            connection = None
    if connection is not None:
        connection[1].close()


async def _exchange(connection: Connection, request: dict[str, Any]) -> dict[str, Any]:
    reader, writer = connection
    body = json.dumps(request["body"])
    headers = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    writer.write(f"POST {request['path']} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    status = int(head.split()[1])
    chunks = []
    async for chunk in _chunks(reader, head):
        chunks.append(chunk)
        if "drop_after" in request and request["body"].get("stream"):
            return {"status": "dropped"}
    reply = b"".join(chunks)
    if status == 200 and _ERROR.search(reply):  # a stream that failed
        status = 500
    tokens = int([0, *_OUTPUT_TOKENS.findall(reply)][-1])
    return {"status": status, "tokens": tokens}


async def _chunks(reader: asyncio.StreamReader, head: bytes) -> AsyncIterator[bytes]:
    if length := re.search(rb"content-length: (\d+)", head):
        yield await reader.readexactly(int(length[1]))
        return
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    await reader.readline()


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(asyncio.run(_run(**json.loads(line)))), flush=True)
