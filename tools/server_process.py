"""Runs turbo's `serve api_server`, or LMDeploy's, on a free port of loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from load_client import Client

_ANNOUNCEMENT = re.compile(r"(?:turbo: serving .* at|Uvicorn running on) http://127\.0\.0\.1:(\d+)")


class ServerError(Exception):
    pass


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    client: Client
    log: Path

    async def metrics(self) -> dict[str, float]:
        """Each sample by name, summed over its labels."""
        totals: dict[str, float] = {}
        for name, value in re.findall(r"^([\w:]+).* (\S+)$", await self.client.get("/metrics"), re.MULTILINE):
            totals[name] = totals.get(name, 0) + float(value)
        return totals

    def terminate(self) -> int:
        self.process.terminate()
        return self.process.wait()


@contextlib.contextmanager
def api_server(package: str, model: str, flags: Sequence[str], key: str | None = None) -> Iterator[Server]:
    """Prints the end of the server's log if the block raises. However it is left, the server ends with it."""
    command = [sys.executable, "-m", package, "serve", "api_server", model, *flags]
    command += ["--server-name", "127.0.0.1", "--server-port", "0", *(["--api-keys", key] if key else [])]
    environment = {name: value for name, value in os.environ.items() if name != "TURBO_API_KEYS"}
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        log = Path(file.name)
        try:
            while not (announced := _ANNOUNCEMENT.search(log.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise ServerError(f"{package}'s server did not start")
                time.sleep(0.05)
            yield Server(process, Client("127.0.0.1", int(announced[1]), key), log)
        except Exception:
            print_end(log)
            raise
        finally:
            process.kill()


def print_end(log: Path) -> None:
    print("The server's log ends:", *log.read_text(errors="replace").splitlines()[-25:], sep="\n  ", flush=True)
