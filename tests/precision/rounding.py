"""Scaled formats by their definitions, in NumPy and gfloat."""

import gfloat
import numpy as np
from gfloat import formats

from tests.references import f64

# As printed in appendix E of the QLoRA paper, and in bitsandbytes.
NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
FLOATS = {
    "float32": formats.format_info_binary32,
    "float16": formats.format_info_binary16,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float4_e2m1fn": formats.format_info_ocp_e2m1,
}


def to_float(x, name="float32"):
    return gfloat.round_ndarray(FLOATS[name], f64(x), sat=True)


def to_table(x, table):
    """A tie goes to the even index, since those entries are looked at first."""
    ordered = np.array(sorted(table)[::2] + sorted(table)[1::2])
    return ordered[np.abs(f64(x)[..., None] - ordered).argmin(axis=-1)]


def scaled_block(x, element, symmetric=True, scale="float32"):
    """One block. Each quotient and product is rounded to float32."""
    x = f64(x)
    if isinstance(element, str) and element.startswith("int"):
        largest = 2 ** (int(element[3:]) - 1) - 1
        table = range(-largest, largest + 1)
    else:
        table = NF4 if element == "nf4" else None if element in FLOATS else element
        largest = max(map(abs, table)) if table else FLOATS[element].max
    span = np.abs(x).max() / largest if symmetric else to_float(np.ptp(x)) / (2 * largest + 1)
    if (step := to_float(to_float([span]), scale)[0]) == 0:
        return 0 * x if symmetric else x
    ratios = to_float(x / step)
    if not symmetric:
        zero = np.rint(to_float([-x.min() / step]))
        return to_float((np.clip(np.rint(ratios) + zero, 0, 2 * largest + 1) - zero) * step)
    if isinstance(table, range):
        return to_float(np.clip(np.rint(ratios), -largest, largest) * step)
    return to_float((to_table(ratios, table) if table else to_float(ratios, element)) * step)


def scaled(x, element, block="row", **options):
    """Of a matrix."""
    named = {"tensor": x.shape, "row": (1, x.shape[1])}
    rows, columns = named.get(block, block if isinstance(block, tuple) else (1, block))
    out = np.zeros(x.shape)
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], columns):
            tile = np.s_[top : top + rows, left : left + columns]
            out[tile] = scaled_block(x[tile], element, **options)
    return out
