import functools

import pytest

# A case that the quick suite leaves out on every backend.
combination = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
