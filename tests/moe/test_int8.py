import pytest
import torch
import torch.nn.functional as F
from kernels_apart import KernelsApart
from torch import nn

from uniperceiver.kernels.library import Kernels, supported
from uniperceiver.layers import attention
from uniperceiver.layers.attention import attend, attend_in_int8, split_heads
from uniperceiver.moe import int8
from uniperceiver.moe.int8 import Before, Int8
from uniperceiver.moe.mlp import activate

APART = [pytest.param(f"{name} apart", marks=pytest.mark.slow) for name in dict.fromkeys([*supported(), "dot"])]


@pytest.fixture(scope="module", params=[*supported(), *APART])
def found(request, tmp_path_factory):
    """Each test runs on every kernel that this machine can."""
    name, *apart = request.param.split()
    return KernelsApart(name, tmp_path_factory.mktemp("kernels")) if apart else Kernels(name)


@pytest.fixture(autouse=True)
def instructions(found, monkeypatch):
    monkeypatch.setattr(int8, "kernels", lambda: found)
    monkeypatch.setattr(attention, "kernels", lambda: found)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(found, expected):
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def rounded(weight):
    """The layer, and the weight that it holds."""
    layer = Int8(weight, None).fine()
    return layer, layer(torch.eye(weight.shape[1])).T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 3), (5, 64, 64), (7, 100, 70), (203, 192, 131)])
def test_a_product_is_near_that_in_floats(rows, inputs, outputs, dtype):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    for layer in (Int8(weight, bias), Int8(weight, bias).fine()):
        assert error(layer(x), F.linear(x, weight.float(), bias)) < 0.025


def test_an_outlier_does_not_drown_the_other_inputs():
    x, weight = torch.randn(2, 40, 192), torch.randn(300, 192)
    x[..., 5] *= 60
    weight[:, 5] /= 60
    steps = x.abs().amax(dim=2, keepdim=True) / 127
    unmixed = error((x / steps).round() * steps @ weight.T, x @ weight.T)
    assert error(Int8(weight, None)(x), x @ weight.T) < min(unmixed / 2, 0.08)


def test_the_largest_products_do_not_overflow():
    x = torch.zeros(2, 4096)
    x[:, ::64] = torch.tensor([[1.0], [-1.0]])  # Mixing makes every input the largest.
    for layer in (Int8(x, None), Int8(x, None).fine()):
        torch.testing.assert_close(layer(x), x @ x.T)


def test_inputs_in_two_bytes_leave_only_the_rounding_of_the_weights():
    weight, x = torch.randn(50, 64), torch.randn(3, 2, 64)
    layer, held = rounded(weight)
    assert error(layer(x), x @ held.T) < 1e-4 < error(Int8(weight, None)(x), x @ held.T) / 30


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_new", "quick_gelu", "relu", "silu"])
def test_what_comes_before_equals_pytorchs(activation, norm, gated):
    (layer, held), x = rounded(torch.randn(20, 75)), torch.randn(2, 5, 75 * (1 + gated)) * 2 + 1
    x[0, 0, :2] = torch.tensor([-300, 30])
    norm = norm and norm(75, eps=0.1)
    for parameter in norm.parameters() if norm else ():
        parameter.normal_()
    hidden = activate(x[..., :75], activation) if activation else x[..., :75]
    hidden = hidden * x[..., 75:] if gated else hidden
    expected = (norm(hidden) if norm else hidden) @ held.T
    assert error(layer.apply(x, Before(activation, gated, norm)), expected) < 3e-4


@pytest.mark.parametrize("is_fine", [False, True])
def test_experts_and_a_residual_are_added_in_floats(is_fine):
    layer, x, residual = Int8(torch.randn(70, 90), None), torch.randn(3, 5, 90), torch.randn(3, 5, 70)
    a, b, mask = torch.randn(6, 90), torch.randn(70, 6), torch.rand(3, 1, 6) < 0.5
    layer = layer.fine() if is_fine else layer
    for own, inner in ((None, x @ a.T), (mask, x @ a.T * mask)):
        assert error(layer.apply(x, Before(), residual, a, b, own), layer(x) + residual + inner @ b.T) < 1e-6


@pytest.mark.parametrize("width", [7, 12, 64])
def test_a_row_does_not_depend_on_its_batch(width):
    layer, x = Int8(torch.randn(9, width), None), torch.randn(7, width) * torch.logspace(-3, 3, 7)[:, None]
    x[2], x[4, 1] = 0, torch.nan
    torch.testing.assert_close(layer(x), torch.cat([layer(row[None]) for row in x]), atol=0, rtol=0, equal_nan=True)
    assert layer(x).isnan().all(dim=1).tolist() == [row == 4 for row in range(7)] and not layer(x)[2].any()
    assert layer(x[:4], slice(4, None)).equal(layer(x[:4])[:, 4:]) and layer(x[:0]).shape == (0, 9)


def test_a_layer_refuses_an_input_of_another_width():
    with pytest.raises(RuntimeError, match="width 8"):
        Int8(torch.randn(9, 8), None)(torch.randn(2, 7))


def heads(batch, count, length, width):
    return split_heads(torch.randn(batch, length, count * width), count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("rows", "keys", "width"), [(1, 1, 2), (1, 300, 64), (77, 77, 72), (13, 131, 5), (200, 200, 64)]
)
def test_attention_is_near_that_in_floats(rows, keys, width, is_masked, dtype):
    queries, mask = 2 * heads(2, 6, rows, width), None
    seen = heads(2, 2, keys, width).to(dtype), heads(2, 2, keys, width).to(dtype)
    if is_masked:  # Causal with holes, over the last keys only.
        mask = (torch.rand(2, 1, rows, rows) < 0.7).tril() | torch.eye(rows, dtype=torch.bool)
    assert error(attend_in_int8(queries, seen, mask), attend(queries, [x.float() for x in seen], mask)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_hidden_positions_change_nothing(dtype):
    queries, (keys, values) = heads(1, 2, 9, 16), heads(2, 2, 40, 16).to(dtype).split(1)
    queries[:, :, 0], mask = 0, (torch.arange(40) < 30).repeat(1, 1, 9, 1)
    keys[:, :, 30:], values[:, :, 30:], mask[:, :, 8] = 6e4, -6e4, False
    found = attend_in_int8(queries, (keys, values), mask)
    assert found[:, :8].equal(attend_in_int8(queries, (keys[:, :, :30], values[:, :, :30]), None)[:, :8])
    assert not found[:, 8].any() and found.equal(attend_in_int8(queries, (keys, values), mask.long()))


def test_many_equal_keys_do_not_overflow():
    ones = torch.ones(1, 1, 9000, 64)
    torch.testing.assert_close(attend_in_int8(ones[:, :, :2], (ones, ones), None), ones[0, :, :2], atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("spoiled", range(3))
def test_attention_passes_a_nan_on(spoiled, dtype):
    given = heads(3, 1, 20, 8).clone()
    given[spoiled, 0, 3, 2] = torch.nan
    assert attend_in_int8(given[:1], given[1:].to(dtype).split(1), None)[0, 3].isnan().any()
