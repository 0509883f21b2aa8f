"""Types a kernel's results for `shard_map`, which cannot see through a kernel."""

from typing import Any

import jax
from jax import lax


def varying_like(results: Any, arguments: Any) -> Any:
    """Marks each result as differing along every mesh axis that any argument differs along."""

    def axes_of(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arguments)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - axes_of(x)), to="varying"), results)
