"""Compiles the kernels for this CPU on first use, and calls them."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import struct
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import constants
from torch import Tensor

logger = logging.getLogger(__name__)

_AVX2 = "-mavx2 -mfma -mf16c"
INSTRUCTIONS = {
    "avx512_vnni": f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    "avx_vnni": f"{_AVX2} -mavxvnni",
    "avx2": _AVX2,
    "dot": "-march=armv8.2-a+dotprod",
}
"""The compiler's flags for each, by PyTorch's name for it. The best comes first."""
_OPTIONS = "-x c - -O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fwrapv -shared -fPIC -lm"
_FILES = "vectors.h", "linear.c", "attention.c"


class Kernels:
    """A function takes one struct of 8-byte fields, which its C file describes."""

    def __init__(self, instructions: str) -> None:
        self._parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
        source = b"".join(Path(__file__).with_name(name).read_bytes() for name in _FILES)
        options = f"{_OPTIONS} {INSTRUCTIONS[instructions]}"
        stamp = hashlib.sha256(repr((options, platform.libc_ver())).encode() + source).hexdigest()
        self.name = f"{instructions}-{stamp[:16]}"
        file = Path(constants.HF_ASSETS_CACHE, "uniperceiver", "kernels", f"{self.name}.so").expanduser()
        with ExitStack() as stack:
            if not os.path.exists(file):
                with suppress(OSError):
                    file.parent.mkdir(0o700, parents=True, exist_ok=True)
                keeps = os.access(file.parent, os.W_OK)  # If not, each process compiles them for itself.
                new = Path(stack.enter_context(TemporaryDirectory(dir=file.parent if keeps else None)), file.name)
                command = [*shlex.split(os.environ.get("CC") or "cc"), *options.split(), "-o", str(new)]
                subprocess.run(command, input=source, capture_output=True, check=True)
                file = new.replace(file) if keeps else new  # Other processes see it whole, or not at all.
            self._library = ctypes.CDLL(str(file))
        self.packed_size = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(("packed_size", self._library))

    def call(self, function: str, layout: str, *fields: Tensor | float | None) -> None:
        """`layout` is that of `struct`. A tensor stands for its address, so C must expect its type and strides."""
        values = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields]
        job = struct.pack(f"2q{layout}", self._parallel_for, torch.get_num_threads(), *values)
        if not getattr(self._library, function)(job):
            raise MemoryError


def supported() -> list[str]:
    """Those of `INSTRUCTIONS` that this CPU has. `ATEN_CPU_CAPABILITY=avx2` holds them back as it does PyTorch's."""
    has, is_held = torch.cpu.get_capabilities(), os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"
    return [name for name in INSTRUCTIONS if has.get(name) and not (is_held and name != "avx2")]


@functools.cache
def kernels() -> Kernels | None:
    """The best for this CPU. If there are none, it says why, once."""
    problem = "this CPU has neither AVX2 nor ARM's dot products"
    for instructions in supported():  # An old compiler may not know the best.
        try:
            return Kernels(instructions)
        except AttributeError:
            problem = "its kernels cannot reach PyTorch's threads on this system"
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", b"").decode(errors="replace").strip()
            problem = f"its kernels need GCC or Clang, as `cc` or in the variable CC ({said[:300] or error})"
    logger.warning("int8 is not available, because %s. The slower float32 takes its place.", problem)
    return None
