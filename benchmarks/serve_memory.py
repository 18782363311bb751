"""The peak memory of `uniperceiver serve` with one taught task, and with twenty copies of it. Linux only.

python benchmarks/serve_memory.py runs/receipts receipt.jpg
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import servers
from PIL import Image

from uniperceiver import combine

TASKS, CLIENTS, REQUESTS, TOKENS = 20, 8, 24, 12


def peak(run: str, tasks: int, image: Image.Image, folder: Path) -> float:
    """In GB, after requests that go to each task in turn."""
    combine([(f"task{number}", run) for number in range(tasks)], folder)
    client = servers.ours(folder)
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda at: servers.ask(client, f"task{at % tasks}", image.copy(), TOKENS), range(REQUESTS)))
    (server,) = max(psutil.Process().children(), key=lambda each: each.create_time()).children()  # Under `timeout`.
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        picture = Image.open(sys.argv[2]).copy()
        print(json.dumps({tasks: peak(sys.argv[1], tasks, picture, Path(scratch, str(tasks))) for tasks in (1, TASKS)}))
