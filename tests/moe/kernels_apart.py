"""The kernels as a program of their own, so that an emulator or a sanitizer can run them."""

import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from uniperceiver.kernels import library

# It reads a function's name and its fields, each with the bytes that it points into, and writes those bytes back.
MAIN = r"""
#include <stdio.h>
static int32_t alone(int64_t begin, int64_t end, int64_t grain, void (*f)(int64_t, int64_t, void *), void *given) {
    if (begin < end) f(begin, end, given);
    return 0;
}
int main(int count, char **words) {
    int64_t job[40] = {(int64_t)alone, 1}, sizes[40] = {0}, fields = 2;
    char *blocks[40] = {0};
    for (; fread(job + fields, 8, 1, stdin) && fread(sizes + fields, 8, 1, stdin); fields++)
        if (sizes[fields]) {
            fread(blocks[fields] = malloc(sizes[fields]), 1, sizes[fields], stdin);
            job[fields] += (int64_t)blocks[fields];
        }
    if (!strcmp(words[1], "packed_size")) return printf("%ld", (long)packed_size(job[2], job[3])) < 0;
#define CALL(name) if (!strcmp(words[1], #name) && !name((void *)job)) return 1;
    CALL(pack) CALL(linear) CALL(attend_cached) CALL(attend_rounded)
    for (int at = 2; at < fields; at++) if (sizes[at]) fwrite(blocks[at], 1, sizes[at], stdout), free(blocks[at]);
}
"""


class KernelsApart:
    """ARM's run under QEMU, and the others with AddressSanitizer."""

    def __init__(self, instructions, folder):
        is_emulated = instructions not in library.supported()
        compiler = ["aarch64-linux-gnu-gcc", "-static"] if is_emulated else ["cc", "-fsanitize=address"]
        self.command = [*["qemu-aarch64"] * is_emulated, str(folder / "kernels")]
        if is_emulated and not (shutil.which(compiler[0]) and shutil.which("qemu-aarch64")):
            pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
        source = "".join(Path(library.__file__).with_name(name).read_text() for name in library._FILES) + MAIN
        options = f"{library._OPTIONS} {library.INSTRUCTIONS[instructions]}".replace("-shared", "").split()
        subprocess.run([*compiler, *options, "-o", self.command[-1]], input=source.encode(), check=True, timeout=300)

    def packed_size(self, outputs, inputs):
        return int(self._run("packed_size", struct.pack("4q", outputs, 0, inputs, 0)))

    def call(self, function, layout, *fields):
        blocks, sent, kinds = [], b"", "".join(int(n or 1) * kind for n, kind in re.findall(r"(\d*)(\w)", layout))
        for kind, field in zip(kinds, fields, strict=True):
            if torch.is_tensor(field):
                blocks.append(block := torch.empty(0, dtype=torch.uint8).set_(field.untyped_storage()).numpy())
                sent += struct.pack("2q", field.storage_offset() * field.itemsize, len(block)) + block.tobytes()
            else:
                sent += struct.pack(f"{kind}q", field or 0, 0)
        answer = self._run(function, sent)
        for block in blocks:
            block.data[:], answer = answer[: len(block)], answer[len(block) :]

    def _run(self, function, sent):
        return subprocess.run(
            [*self.command, function], input=sent, stdout=subprocess.PIPE, check=True, timeout=100
        ).stdout
