"""Runs a function on several CPU ranks, over loopback and with time-outs."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from one process that has already paid for these imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["uniperceiver.run.train", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "pytest"]
)


def _rank(rank, count, folder, function, arguments):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0", "RANK": str(rank)}
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # Loader processes start as they would under torchrun.
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=count, rank=rank)
    try:
        result = function(*arguments)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
    dist.barrier()
    os._exit(0)


def on_ranks(count, function, *arguments, timeout=240):
    """What `function(*arguments)` returns on each rank. It must be importable."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [_CONTEXT.Process(target=_rank, args=(r, count, folder, function, arguments)) for r in range(count)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while any(each.is_alive() for each in ranks) and not any(each.exitcode for each in ranks):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.02)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(count)]
