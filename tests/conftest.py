import os

# Tests run side by side, where OpenMP's spinning threads would starve those with work to do.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
