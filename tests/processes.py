"""New processes that start at once.

A new interpreter spends seconds on importing torch. These processes are forks of a server that has imported the
package and done nothing else, so they share no state with the test either.
"""

import multiprocessing
import os
import runpy
import sys
from types import SimpleNamespace

from sb3_marl.envs import workers
from tests.helpers import ROOT

FORK_SERVER = multiprocessing.get_context("forkserver")
# A process has one server, which sweeps use too, so this is the list that they ask for.
FORK_SERVER.set_forkserver_preload(["sb3_marl.experiments.processes", "torch._dynamo"])


def fork_env_workers(monkeypatch):
    """Have ``make_vec_env`` take its workers from the server, where it would spawn them."""
    stand_in = SimpleNamespace(**vars(multiprocessing) | {"get_context": lambda method: FORK_SERVER})
    monkeypatch.setattr(workers, "multiprocessing", stand_in)


class ForkedPython:
    """Like ``Popen([sys.executable, *arguments])``, for ``-m module``, ``-c code`` or a script.

    ``stdout`` has the errors too.
    """

    def __init__(self, *arguments, cwd=ROOT, env=None):
        reader, writer = FORK_SERVER.Pipe(duplex=False)
        self._process = FORK_SERVER.Process(target=_run, args=(list(map(str, arguments)), cwd, env or {}, writer))
        self._process.start()
        self.stdout = os.fdopen(os.dup(reader.fileno()))
        reader.close()
        writer.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stdout.close()
        self._process.join(60)
        self.kill()


def run_forked(*arguments):
    with ForkedPython(*arguments) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output


def _run(arguments, cwd, env, output):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    os.chdir(cwd)
    os.environ.update(env)
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code]:
            exec(code, {})
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
