"""Pallas kernels: arrays in, arrays out. `gatework.ops` checks arguments and chooses among them."""
