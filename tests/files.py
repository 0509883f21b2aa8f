"""Awkward names for files, and a disk that fills."""

import contextlib
import os
import sys

import pytest

AWKWARD = ["run[1]", "back\\slash", "50%20?a=b#c", "*", " a b ", "模型é", "gs:", "x~", "n" * 255]
AWKWARD += ["a.__lock", "{a}\n'\""]
if sys.platform == "linux":
    AWKWARD.append(os.fsdecode(b"latin\xe9"))


@contextlib.contextmanager
def files_limited_to(size):
    """A write past `size` bytes fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
