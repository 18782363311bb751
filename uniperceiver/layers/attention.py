"""Attention and rotary positions. H heads of width d; keys and values may have fewer heads."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from uniperceiver.kernels.library import kernels
from uniperceiver.moe.matmul import HAS_BF16, joined

KeysValues = tuple[Tensor, Tensor]
"""Each [B, key-value heads, L, d]."""
Rotation = tuple[Tensor, Tensor]
"""Cosines and signed sines, each [B, 1, L, d]."""

_SHORT, _LONG = 256, 1024
_SCORES_AT_ONCE = 1 << 20
BEAMS_AT_ONCE = 64
_BF16_WITHOUT_AMX = HAS_BF16 and not torch.cpu.get_capabilities().get("amx_bf16")


def attend(queries: Tensor, keys_values: KeysValues, mask: Tensor | None) -> Tensor:
    """Queries [B, H, L, d] to [B, L, H * d]. `mask` covers the last keys; those before it are visible to all."""
    keys, values = keys_values
    mask, grouped = _over_all_keys(mask, keys), bool(keys.shape[1] != queries.shape[1])
    if grouped and queries.is_cpu and queries.dtype == torch.bfloat16:
        # As further rows of their key's head, or the kernel would convert each key once for every head that reads it.
        (batch, heads, rows, width), group = queries.shape, queries.shape[1] // keys.shape[1]
        mask = None if mask is None else mask.expand(-1, -1, rows, -1).repeat(1, 1, group, 1)
        attended = attend(queries.reshape(batch, heads // group, group * rows, width), keys_values, mask)
        return attended.view(batch, group, rows, heads // group, width).permute(0, 2, 3, 1, 4).flatten(2)
    if _suits_products(queries, keys):
        attended = _attend_by_products(queries, keys, values, mask)
    elif queries.is_cuda and mask is not None:
        attended = _attend_without_planning(queries, keys, values, mask)
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=grouped)
    return attended.transpose(1, 2).flatten(2)


def _suits_products(queries: Tensor, keys: Tensor) -> bool:
    """Whether plain products beat a CPU's fused kernel, as they can several times over in bf16.

    That kernel's backward pass is slow on short sequences, and its forward pass uses no bf16 instructions but AMX.
    """
    if not (queries.is_cpu and queries.dtype == torch.bfloat16):
        return False
    if queries.requires_grad:  # The scores are kept for the backward pass, which bounds their length.
        return keys.shape[2] <= (_LONG if _BF16_WITHOUT_AMX else _SHORT)
    return _BF16_WITHOUT_AMX and queries.shape[2] > _SHORT // 2


def _attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """A few heads at a time, so that their scores stay in the processor's cache."""
    heads, attended = max(_SCORES_AT_ONCE // max(len(keys) * queries.shape[2] * keys.shape[2], 1), 1), []
    for q, k, v in zip(*(each.split(heads, dim=1) for each in (queries, keys, values)), strict=True):
        scores = (q * q.shape[3] ** -0.5) @ k.mT
        scores = scores if mask is None else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        attended.append(scores.softmax(dim=3) @ v)
    return torch.cat(attended, dim=1)


def _attend_without_planning(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """cuDNN, a recent GPU's default, plans anew for each shape, and masked shapes change with every batch and token."""
    # The memory-efficient kernel, the only other fused one that takes a mask, needs a key for each head.
    keys, values = _for_each_head(queries, keys, values)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)


def _for_each_head(queries: Tensor, keys: Tensor, values: Tensor) -> KeysValues:
    if (group := queries.shape[1] // keys.shape[1]) == 1:
        return keys, values
    return keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)


def attend_sparsely(queries: Tensor, keys_values: KeysValues, mask: Tensor | None) -> Tensor:
    """The same, for many beams. Each sees few of the cached keys, and reading all would take time in their square."""
    mask, attended = _over_all_keys(mask, keys_values[0]), []
    assert mask is not None
    for some, seen in zip(queries.split(BEAMS_AT_ONCE, dim=2), mask.split(BEAMS_AT_ONCE, dim=2), strict=True):
        used = seen.flatten(0, 2).any(dim=0)
        attended.append(attend(some, (keys_values[0][:, :, used], keys_values[1][:, :, used]), seen[..., used]))
    return torch.cat(attended, dim=1)


def attend_in_int8(queries: Tensor, keys_values: KeysValues, mask: Tensor | None) -> Tensor:
    """The same between int8 layers, in fp32. A cache in fp16 is read as it is, and all else is rounded to int16."""
    (batch, heads, rows, width), (_, kv_heads, length, _) = queries.shape, keys_values[0].shape
    is_cached, out = keys_values[0].dtype == torch.float16, queries.new_empty(batch, rows, heads * width)
    mask = None if mask is None else _over_all_keys(mask.bool(), keys_values[0]).expand(batch, 1, rows, length)  # type: ignore[union-attr]
    found, kind, fields = kernels(), torch.float16 if is_cached else torch.float32, list[Tensor | int | None]()
    assert found is not None and queries.is_cpu and queries.dtype == torch.float32 and heads % kv_heads == 0
    assert all(each.dtype == kind and each.shape == (batch, kv_heads, length, width) for each in keys_values)
    for each in (queries, *keys_values, mask):
        each = each if each is None or each.stride(3) == 1 else each.contiguous()
        fields += [None] * 4 if each is None else [each, *[step * each.itemsize for step in each.stride()[:3]]]
    function = "attend_cached" if is_cached else "attend_rounded"
    found.call(function, "23q", batch, heads, kv_heads, rows, length, width, *fields, out)
    return out


def mean_of_values(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the values [B, H, keys, d] that each query may see, [B, L or 1, D]."""
    values, mask = values.transpose(1, 2).flatten(2), _over_all_keys(mask, values)
    if mask is None:
        return values.mean(dim=1, keepdim=True)
    return (mask[:, 0] / mask[:, 0].sum(dim=2, keepdim=True).clamp(min=1)).to(values.dtype) @ values


def _over_all_keys(mask: Tensor | None, keys: Tensor) -> Tensor | None:
    if mask is None or mask.shape[-1] == keys.shape[2]:
        return mask
    return F.pad(mask, (keys.shape[2] - mask.shape[-1], 0), value=True)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, L, heads * d] to [B, heads, L, d]."""
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def join(sources: Sequence[KeysValues], dtype: torch.dtype) -> KeysValues:
    """Concatenate keys, and values, along their length."""
    if len(sources) == 1:
        keys, values = sources[0]
        return sources[0] if keys.dtype == values.dtype == dtype else (keys.to(dtype), values.to(dtype))
    keys, values = (joined([each.to(dtype) for each in side], dim=2) for side in zip(*sources, strict=True))
    return keys, values


def rotation_at(positions: Tensor, frequencies: Sequence[float]) -> Rotation:
    """For positions [B, L] and d / 2 frequencies."""
    angles = positions[:, None, :, None].float() * torch.tensor(frequencies).to(positions.device, non_blocking=True)
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([cosines, cosines], dim=3), torch.cat([-sines, sines], dim=3)


def rotate(x: Tensor, rotation: Rotation | None, rows: slice = slice(None)) -> Tensor:
    """Turn each pair (i, i + d / 2) of x [B, H, rows, d], as Llama does."""
    if rotation is None:
        return x
    cosines, sines = rotation if rows == slice(None) else (each[:, :, rows] for each in rotation)
    if cosines.dtype != x.dtype:
        cosines, sines = cosines.to(x.dtype), sines.to(x.dtype)
    return x * cosines + x.roll(x.shape[3] // 2, 3) * sines
