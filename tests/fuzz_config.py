"""A damaged config is either refused with an InputError, or loads to something that dumps back to itself.

`python tests/fuzz_config.py --seconds 600` checks that for longer than the tests do.
"""

import argparse
import itertools
import logging
import random
import tempfile
import time
from pathlib import Path

from uniperceiver import InputError
from uniperceiver.config import load_config
from uniperceiver.config.load import dump_config, flatten
from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.files import shipped_configs

PIECES = [
    *"[]{}:,-?&*!|>'\"%@`#\\\t\n\r \0\x85\u2028\ufeffé猫.~",
    *[
        "&a ",
        "*a",
        "<<: ",
        "!!str ",
        "!!binary ",
        "---\n",
        "...\n",
        "null",
        "None",
        "1e999",
        "-1",
        "0x10",
        "1_000",
        "9" * 30,
    ],
    *[
        "_BASE_: demo\n",
        "_BASE_: [[x]]\n",
        "TASKS",
        "\\U0010FFFF",
        '"\\ud800"',
        '"\\0"',
        "%YAML 1.1\n",
        "yes",
        "0.5",
        "[a, b]",
        "{a: 1}",
    ],
    "MODEL: {META_ARCHITECTURE: x}\n",
]
SAMPLES = [path.read_text() for path in shipped_configs().values() if "TASKS" in path.read_text()]
NAMES = [*KEYS, *(f"TASKS.caption.{name}" for name in TASK_KEYS), "TASKS", "MODEL", "TASKS.caption", ""]


def check(draw, folder):
    """Whether this draw's config loaded."""
    text = draw.choice(SAMPLES).replace("../", "")
    for _ in range(draw.randrange(3)):
        at = draw.randrange(len(text))
        text = text[:at] + draw.choice(PIECES) * draw.choice([1, 1, 1, 50]) + text[at + draw.choice([0, 0, 1, 20]) :]
    overrides = []
    for _ in range(draw.choice([0, 0, 1, 2])):
        overrides += [draw.choice(NAMES), "".join(draw.choices(PIECES, k=draw.randint(1, 2)))]
    path = folder / "fuzzed.yaml"
    path.write_bytes(text.encode(draw.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace"))
    try:
        config = load_config(path, overrides)
    except InputError:
        return False
    path.write_text(dump_config(config), encoding="utf-8")
    assert flatten(load_config(path)) == flatten(config), (text, overrides)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    deadline, failures = time.monotonic() + parser.parse_args().seconds, 0
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            try:
                check(random.Random(seed), Path(scratch))
            except Exception as error:
                failures += 1
                print(f"seed {seed}: {error!r:.200}", flush=True)
    print(f"{seed + 1} cases, {failures} failures")
    raise SystemExit(bool(failures))
