import os

# For the tests of meshes. It must be set before JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
