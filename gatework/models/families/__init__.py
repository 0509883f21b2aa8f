"""Each file here defines a `FAMILY`, which the registry finds. None imports another."""
