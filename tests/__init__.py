import os

# For the tests of meshes, and to give the GPU interpreter threads. JAX reads it as it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
