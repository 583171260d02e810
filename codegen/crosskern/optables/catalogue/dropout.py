"""Dropout by a mask, and masks and normal numbers that follow from a seed."""

import math
from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.optables.catalogue.bits import LOWEST_FIRST, packed
from crosskern.optables.catalogue.elementwise import single
from crosskern.optables.catalogue.entries import Declared, Function, Int, Ints, Number, Tensor, dtype_of, fused, require
from crosskern.optables.tensors import torch

_WORD = 2**32 - 1
# `drop_out_v3` deals out the elements as PyTorch's kernel does on a GPU with this many threads.
_BLOCK, _MOST_THREADS = 256, 78 * 2048


def _leading(flags: Tensor, shape: Sequence[int]) -> Tensor:
    if flags.numel() < math.prod(shape):
        raise InputError(f"the mask has {flags.numel()} flags, too few for the shape {list(shape)}")
    return flags.flatten()[: math.prod(shape)].reshape(shape)


def _unpacked(mask: Tensor, shape: Sequence[int]) -> Tensor:
    require(mask.dtype == torch.uint8, f"for a mask of {mask.dtype}")
    return _leading((mask[..., None] & torch.tensor(LOWEST_FIRST, dtype=torch.uint8)) != 0, shape)


def _mask(is_kept: Tensor, shape: Sequence[int] | None) -> Tensor:
    """It is padded with zeros to a multiple of 128 bits, or to the shape that the row declares."""
    count = is_kept.numel()
    length = math.prod(shape) * 8 if shape else count + -count % 128
    return packed(torch.cat([is_kept.flatten(), torch.zeros(max(length - count, -count % 8), dtype=torch.bool)]))


def _kept(x: Tensor, is_kept: Tensor, keep_prob: float) -> Tensor:
    """CANN's references do not look at the mask if everything is kept, or nothing."""
    if keep_prob in (0, 1):
        return x.clone() if keep_prob else torch.zeros_like(x)
    return torch.where(is_kept, x * (1 / keep_prob), 0)


def _drop_out_do_mask(x: Tensor, mask: Tensor, keep_prob: Number) -> Tensor:
    return _kept(x, _unpacked(mask, x.shape), keep_prob)


def _bernoulli_mask(
    mask: Tensor, *, output_shape: Sequence[int], mask_aliases_out: int = 0, declared: Declared
) -> Tensor:
    return _unpacked(mask, output_shape).to(declared.dtype(0, torch.float32))


def _philox(seed: int, first: int, steps: Tensor, upper: Tensor | int) -> Tensor:
    """Philox 4x32-10: four words for each counter, whose lower 64 bits are `first + steps`."""
    a = steps + (first & _WORD)
    b = (a >> 32) + (first >> 32 & _WORD)
    c = (b >> 32) + (upper & _WORD)
    a, b, c, d = (word & _WORD for word in (a, b, c, (c >> 32) + (upper >> 32)))
    for n in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57  # they may wrap around, which keeps all 64 bits
        keys = (seed + n * 0x9E3779B9) & _WORD, ((seed >> 32) + n * 0xBB67AE85) & _WORD
        a, b, c, d = (word & _WORD for word in (right >> 32 ^ b ^ keys[0], right, left >> 32 ^ d ^ keys[1], left))
    return torch.stack([a, b, c, d], -1)


def _stream(seed: int, first: int, upper: int, count: int) -> Tensor:
    """At least `count` words, from consecutive counters."""
    return _philox(seed, first, torch.arange(-(-count // 4)), upper).flatten()


def _halves(offset: list[int] | None) -> list[int]:
    if offset and len(offset) != 2:
        raise InputError(f"the offset is two numbers, not {len(offset)}")
    return offset or [0, 0]


def _stateless_drop_out_gen_mask(
    shape: Ints, prob: Number, seed: Int, seed1: Int, offset: Ints | None = None, *, declared: Declared
) -> Tensor:
    """`prob` is the share that is kept. `seed1` has no effect."""
    count, (lower, upper) = math.prod(shape), _halves(offset)
    words = _stream(seed, lower, upper, count)[:count]
    return _mask((2 * words + 1).float() * 2.0**-33 < prob, declared.shape())


@fused
def _drop_out_v3(
    x: Tensor,
    noise_shape: Ints | None = None,
    p: Number = 0.5,
    seed: Int = 0,
    offset: Ints | None = None,
    *,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    """A thread takes a vector of up to 16 bytes at a time, and has a stream of its own."""
    require(noise_shape in (None, [], list(x.shape)), "with a noise_shape")
    count, positions = x.numel(), torch.arange(x.numel())
    width = math.gcd(count, 16 // declared.dtypes[0].itemsize)
    threads = min(max(count + -count % _BLOCK, _BLOCK), _MOST_THREADS)
    turn, thread = positions // width // threads, positions // width % threads
    place = turn * (4 if width == 2 else width) + positions % width  # in that stream
    blocks = _philox(seed, _halves(offset)[1] % 2**64 // 4, place // 4, thread)
    is_kept = blocks.gather(1, place[:, None] % 4).reshape(x.shape) <= math.floor((1 - p) * 2**32 - 0.5)
    y = torch.zeros_like(x) if p == 1 else x * is_kept * (1 / (1 - p))
    return y, _mask(is_kept, declared.shape(1))


def _random_standard_normal_v2(
    shape: Ints, offset: Int, *, dtype: int | str = 0, seed: int = 0, seed2: int = 0, declared: Declared
) -> tuple[Tensor, Tensor]:
    """TensorFlow's numbers, by the method of Box and Muller. The second output is the next call's offset."""
    require(seed or seed2, "without a seed, since its result is then random")
    count = math.prod(shape)
    fractions = (_stream(seed, offset, seed2, count) & (2**23 - 1)) * 2.0**-23
    radius, angle = (-2 * fractions[::2].clamp(min=1e-7).log()).sqrt(), fractions[1::2] * math.tau
    values = torch.stack([radius * angle.sin(), radius * angle.cos()], 1).flatten()[:count].reshape(shape)
    return values.to(declared.dtype(0, dtype_of(dtype))), torch.tensor([offset + 256 * count])


OPERATORS: dict[str, Function] = {
    "bernoulli_mask": _bernoulli_mask,
    "drop_out_do_mask": _drop_out_do_mask,
    "drop_out_do_mask_v3_d": lambda x, mask, *, keep_prob: _kept(x, _leading(mask != 0, x.shape), single(keep_prob)),
    "drop_out_v3": _drop_out_v3,
    "random_standard_normal_v2": _random_standard_normal_v2,
    "stateless_drop_out_gen_mask": _stateless_drop_out_gen_mask,
}
