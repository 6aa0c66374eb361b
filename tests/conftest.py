import os

import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# Tiny networks only lose time to threads, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)
