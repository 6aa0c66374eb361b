"""Real torchrun processes, on the loopback interface."""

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
    run_on_loopback(sys.argv[1:])
