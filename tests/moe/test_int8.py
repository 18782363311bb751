import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from uniperceiver.moe import int8
from uniperceiver.moe.int8 import Int8, has_int8

pytestmark = pytest.mark.skipif(not has_int8(), reason="needs oneDNN's int8 product")


def error(width=192):
    """With one input that is far larger than the others, as a pretrained tower has."""
    draw = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=draw) for shape in ((2, 40, width), (300, width), (300,)))
    x[..., 5] *= 60
    weight[:, 5] /= 60
    expected = F.linear(x, weight, bias)
    return ((Int8(weight, bias)(x) - expected).norm() / expected.norm()).item()


def test_an_outlier_does_not_drown_the_other_inputs(monkeypatch):
    mixed = error()
    monkeypatch.setattr(int8, "_hadamard", lambda width: torch.ones(1, 1))
    assert mixed < min(error() / 2, 0.08)


def test_inputs_in_two_bytes_leave_only_the_rounding_of_the_weights():
    weight, x = torch.randn(50, 64), torch.randn(3, 2, 64)
    layer = Int8(weight, None)
    expected = x @ layer.fine()(torch.eye(64))
    assert (layer.fine()(x) - expected).norm() < (layer(x) - expected).norm() / 50


def test_without_vnni_generated_text_meets_weights_in_fp16(monkeypatch):
    monkeypatch.setattr(int8, "_weight_limit", lambda: 63)
    weight, bias, x = torch.randn(50, 64).bfloat16(), torch.randn(50), torch.randn(3, 2, 64)
    layer, expected = Int8(weight, bias), F.linear(x, weight.float(), bias)
    torch.testing.assert_close(layer.fine()(x, slice(10, None)), expected[..., 10:], atol=1e-4, rtol=0)
    assert layer.fine()(x[:0]).shape == (0, 2, 50) and 1e-3 < (layer(x) - expected).abs().max() < 1


def test_no_overflow_without_vnni():
    code = f"import runpy; assert runpy.run_path({__file__!r})['error']() < 0.08"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True, timeout=100
    )


@pytest.mark.parametrize("width", [7, 12, 64])
def test_a_row_does_not_depend_on_its_batch(width):
    layer, x = Int8(torch.randn(9, width), None), torch.randn(5, width) * torch.logspace(-3, 3, 5)[:, None]
    x[2] = 0
    torch.testing.assert_close(layer(x), torch.cat([layer(row[None]) for row in x]))
    assert layer(x, slice(4, None)).equal(layer(x)[:, 4:]) and layer(x[:0]).shape == (0, 9) and not layer(x)[2].any()
