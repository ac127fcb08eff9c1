"""A front for servers of this process, with no Ray, and the loads that tests send to fronts."""

import asyncio
import contextlib
import random
import string
from concurrent.futures import ThreadPoolExecutor

from support.servers import hosting

from turbo.serve.app import Access, behind_door
from turbo.serve.replicas.fleet import Post, watched_fleet
from turbo.serve.replicas.front import Front
from turbo.serve.server import until
from turbo.serve.settings import ServerConfig

REPLICA_KEY = "between the front and its replicas"


class Cable:
    """Carries a replica's connections, so that a test can make it look dead or silent."""

    def __init__(self, server, replica):
        self._server, self._replica, self._loop = server, replica, asyncio.get_running_loop()
        self._writers, self._silent = [], False

    def plug_in(self):
        """As a new process."""
        asyncio.run_coroutine_threadsafe(self.listen(), self._loop).result()

    def cut(self):
        self._loop.call_soon_threadsafe(self.close)

    def fall_silent(self):
        self._silent = True

    async def listen(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        service, port = self._server.service, self._listener.sockets[0].getsockname()[1]
        pages = service.engine.stats().pages_total
        self._replica.found(Post("127.0.0.1", port, 0, service.session_len, service.batch, pages))
        await self._replica.probe()

    def close(self):
        self._listener.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        self._writers.append(writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*self._server.address)
            self._writers.append(far_writer)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if not self._silent:
                    writer.write(data)


def fronting(*servers, keys=(), **config):
    """Yields a Client, with the `front` and a cable to each server. Those must take REPLICA_KEY."""

    async def main(client, run):
        async with watched_fleet(len(servers), REPLICA_KEY) as fleet:
            client.front = front = Front(fleet, ServerConfig(**config))
            client.cables = list(map(Cable, servers, fleet.replicas))
            for cable in client.cables:
                await cable.listen()
            await until(lambda: fleet.up == fleet.replicas, 60)
            await run(front, behind_door(front, front, Access(keys)))
            for cable in client.cables:
                cable.close()

    return hosting(main)


def by_replica(client, name):
    """The samples of one metric."""
    return {int(sample.labels["replica"]): sample.value for sample in client.samples() if sample.name == name}


def chat_hit_rate(client, conversations=12, turns=6):
    """The share of prompt tokens that come from the cache, in conversations that have one system prompt."""

    def converse(seed):
        messages, usages = [{"role": "system", "content": "Be brief. " * 15}], []
        for turn in range(turns):
            question = "".join(random.Random(f"{seed} {turn}").choices(string.ascii_letters, k=150))
            messages.append({"role": "user", "content": question})
            reply = client.ask("/v1/chat/completions", messages=messages, max_tokens=4, temperature=0)
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            usages.append(reply["usage"])
        return usages

    with ThreadPoolExecutor(6) as threads:
        usages = [usage for some in threads.map(converse, range(conversations)) for usage in some]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)
