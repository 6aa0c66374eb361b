"""The insides of the backends that tests reach."""

import torch as th

from sb3_marl.backends import threads


def n_graphs(model):
    return model.updater.compiler.n_graphs


def pretend_torch_chose(monkeypatch, n_threads):
    monkeypatch.setattr(threads, "_default_threads", n_threads)
    th.set_num_threads(n_threads)
