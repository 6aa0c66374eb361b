"""No change to the process outlives a call."""

import multiprocessing
import os
from types import SimpleNamespace
from unittest import mock

import torch as th

from sb3_marl.backends import threads
from sb3_marl.experiments import cluster
from sb3_marl.experiments.jobs import Ended
from tests import process_state
from tests.helpers import run_python


def test_calls_leave_a_new_process_as_it_was():
    # With no count of threads given, the library chooses one for each call.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    run_python("-m", process_state.__name__, env=environment)


def test_a_job_leaves_its_dask_worker_as_it_was(monkeypatch):
    def carry_out(report):
        threads.set_threads(th.get_num_threads() + 1)
        assert not multiprocessing.current_process().daemon
        return Ended("it has no files")

    monkeypatch.setattr(cluster, "import_extra", mock.Mock())
    monkeypatch.setattr(cluster, "replace", lambda job, folder: SimpleNamespace(carry_out=carry_out))
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with process_state.unchanged("The job", process_state.settings):
        process_state.work_as_dask_does(mock.Mock(**{"folder.name": "run"}))
