"""Real torchrun processes, on the loopback interface."""

import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

# Importing this from the helpers would make the launcher import the whole library.
ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def torchrun(*arguments, n_ranks=2):
    return subprocess.Popen(
        [sys.executable, __file__, *map(str, ["--nproc-per-node", n_ranks, *arguments])],
        cwd=ROOT,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def restarting_command(*arguments):
    """``torchrun --max-restarts 1 -m sb3_marl``.

    On Linux the ranks are forks of the launcher, which spares each start its imports.
    """
    start_method = "fork" if sys.platform == "linux" else "spawn"
    return torchrun("--max-restarts", 1, "--start-method", start_method, "--run-path", __file__, *arguments)


def finished(process, timeout=300):
    """The output of a launch that must succeed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()  # torchrun passes it on to its ranks.
    assert process.returncode == 0, output[-6000:]
    return output


def run_on_loopback(arguments):
    """torchrun's store would listen on every interface. It shares a server that its process has on that port."""
    from torch.distributed import TCPStore, run

    server = socket.create_server(("127.0.0.1", 0))
    host, port = server.getsockname()
    _store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=server.detach())
    run.main(["--master-addr", host, "--master-port", str(port), *arguments])


if __name__ == "__main__":
    if "--run-path" in sys.argv:
        import torch._dynamo  # noqa: F401  torch's optimisers would import it in each rank.

        import sb3_marl.cli  # noqa: F401
    if "--nproc-per-node" in sys.argv:
        gc.freeze()
        run_on_loopback(sys.argv[1:])
    else:  # A rank of ``restarting_command``. After a ``sys.exit(0)``, torchrun would wait for its result.
        from sb3_marl.cli import main

        assert main(sys.argv[1:]) == 0
