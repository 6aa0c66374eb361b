import os

import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# Tiny networks only lose time to threads, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all-variants", action="store_true", help="run the whole conformance suite for every algorithm")
