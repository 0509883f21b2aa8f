import os

# For the tests of meshes, and to give the GPU interpreter threads. It must be set before JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
