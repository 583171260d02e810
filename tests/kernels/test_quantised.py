"""Integer arithmetic against Python's own integers, and figures worked out by hand."""

from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from crosskern.lowering.binary import binary_conv
from crosskern.ops import linear, quantised
from crosskern.ops.basic import constant
from crosskern.ops.movement import pad
from crosskern.ops.rescale import fixed_point, requantise
from tests.support.graphs import Batch


def rounded_twice(x, multiplier, shift):
    """TFLite's rule: ties up after the multiply, and away from zero after the shift."""
    product = (x * 2 ** max(shift, 0) * multiplier + 2**30) // 2**31
    divisor = 2 ** max(-shift, 0)
    return (abs(product) + divisor // 2) // divisor * (-1 if product < 0 else 1)


def test_rounding_and_long_sums(target):
    b = Batch()
    for channels in (4, 5, 19):  # a vector's body and its tail round alike
        sums = b.feed(np.repeat([[1], [5], [9], [-6]], channels, 1), INT32)
        codes = requantise(sums, fixed_point(0.25), 0, (-128, 127), INT8, 9)
        b.output(codes, "a quarter", np.int8(np.repeat([[1], [2], [3], [-2]], channels, 1)))
    # Each bound and shift takes another of the shortened sequences.
    for bound, shifts in (
        (300, (-4, -1)),
        (2**20, (-14, -9)),
        (2**29 - 1, (-31, -21)),
        (2**30, (-26, -22)),
        (2**31 - 1, (-31, -22)),
        (60, (0, 2)),
        (9, (-31, -2)),
    ):
        for zero_point, low in ((-7, -128), (-7, -7), (100, -128)):
            multipliers = np.int32([2**30, 2**31 - 1, 3 << 29, 2**30 + 2, 77 << 24, *b.between(2**30, 2**31 - 1, 6)])
            shift, sums = (
                np.int32(b.between(*shifts, 11)),
                np.int32([[bound] * 11, [-bound] * 11, *b.between(-bound, bound, (200, 11))]),
            )
            exact = np.vectorize(rounded_twice, [object])(*(x.astype(object) for x in (sums, multipliers, shift)))
            codes = requantise(b.feed(sums), (multipliers, shift), zero_point, (low, 127), INT8, bound)
            b.output(codes, f"{bound} {shifts}", np.clip(exact + zero_point, low, 127).astype(INT8))
    halves = b.feed([0.5, -0.5, 0.7, -0.7, 1.5, -1.5, 2.5, -2.5, 300], FLOAT32)
    b.output(quantised.quantize(halves, 1.0, 1, INT8), "ties to even", np.int8([1, 1, 2, 0, 3, -1, 3, -1, 127]))
    # Beyond 2^24 a depthwise sum no longer fits a float.
    x, w = b.feed(np.full((1, 301, 2), 255), UINT8), constant(np.full((301, 1, 2), 255), "int16")
    b.output(
        quantised.conv(x, 0, w, linear.window([301]), [(0, 0)], 2), "long window", np.int32([[[301 * 255 * 255] * 2]])
    )
    b.check(target)


def test_bit_packing(target):
    b = Batch()
    size = 4 if target.low_bit != "Popcount" else 8
    for channels in (1, 7, 32, 67):
        codes, signs = np.array(b.between(0, 3, (1, 5, channels))), b.random.choice([-1, 1], (1, channels, 3))
        sums = linear.conv(b.feed(codes, UINT8), constant(signs, INT8), linear.window([1]), [(0, 0)], 1, INT32)
        packed = binary_conv(replace(sums, kind=replace(sums.kind, span=(0, 3))), signs, target.low_bit != "Popcount")
        data, weights = packed.operands[0].operands
        count = -(-channels // size)
        words, bits = np.zeros((1, 5, count), int), np.zeros((1, count, 3), int)
        for channel in range(channels):
            place, word = divmod(channel, count)
            code = codes[..., channel]
            words[..., word] += 16 * 4**place * code if size == 4 else 2**place * (code % 2 + 256 * (code // 2))
            bits[:, word] += 2**place * (signs[:, channel] < 0)
        b.output(data, f"{channels} codes", np.uint16(words))
        b.output(weights, f"{channels} signs", np.uint8(bits))
    b.check(target)


def test_narrow_elements_are_moved_and_filled_in_runs_of_any_length(target):
    b = Batch()
    for dtype, filler in ("int8", -3), ("uint8", 200), ("int16", -300), ("uint16", 40000):
        for length in 7, 16, 45, 75:
            values, widths = b.between(0, 127, (3, length)), [(1, 0), (length + 2, 1)]
            padded = pad(b.feed(values, dtype), widths, filler)
            b.output(padded, f"{length} of {dtype}", np.pad(np.array(values, dtype), widths, constant_values=filler))
    b.check(target)
