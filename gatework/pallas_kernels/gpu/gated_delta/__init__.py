"""The kernels of the gated delta rule, and of its gradient."""
