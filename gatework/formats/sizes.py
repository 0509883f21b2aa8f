"""How much memory arrays take."""

import jax


def bytes_of(tree: object) -> int:
    """Of all the arrays in a pytree, or of their shapes alone."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
