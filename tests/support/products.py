"""What the tests of the catalogue's products share, in plain NumPy."""

import numpy as np


def packed(scales, offsets=0):
    """Scales as the cube unit takes them, with ones in the low bits, which do not count."""
    return (scales.view(np.uint32).astype(np.int64) | 0x1FFF | (offsets % 512) << 37 | 1 << 46).astype(np.uint64)


def convolved(x, w, strides=1, pads=None, dilations=1):
    """With the channels first, and as many groups as the shapes imply."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *(pads or [(0, 0)] * (x.ndim - 2))])
    extents = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilations - 1) // strides + 1
    y, channels = np.zeros((len(x), len(w), *extents)), w.shape[1]
    for k, *at in np.ndindex(y.shape[1:]):
        first = k // (len(w) * channels // x.shape[1]) * channels
        for tap in np.ndindex(w.shape[2:]):
            place = np.multiply(at, strides) + np.multiply(tap, dilations)
            y[(..., k, *at)] += x[(..., slice(first, first + channels), *place)] @ w[(k, ..., *tap)]
    return y
