import os

# Tests run side by side and in child processes: one thread each, loopback only.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
