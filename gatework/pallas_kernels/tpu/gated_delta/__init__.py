"""The kernels of the gated delta rule."""
