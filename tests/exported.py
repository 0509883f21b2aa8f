"""Runs exported files in a process that has JAX, and not gatework."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

_RUN = """
import pathlib, sys
sys.modules["gatework"] = sys.modules["flax"] = None
import jax, numpy as np
for file in map(pathlib.Path, sys.argv[1:]):
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    results = exported.call(*np.load(f"{file}.in.npz").values())
    np.savez(f"{file}.out.npz", *jax.tree.leaves(results))
"""


def run_with_jax_alone(calls):
    """`calls` maps each file to its arrays. Gives a list of results for each."""
    for file, arrays in calls.items():
        np.savez(f"{file}.in.npz", *arrays)
    subprocess.run([sys.executable, "-c", _RUN, *calls], check=True)
    return [list(np.load(f"{file}.out.npz").values()) for file in calls]


def assert_names_no_folder(file):
    """Of this checkout, of Python or of its packages."""
    for folder in Path(__file__).parents[1], Path(jax.__file__).parents[1], sys.base_prefix:
        assert f"{folder}/".encode() not in file.read_bytes()
