"""The kernel against torch, and against the limit of the CPU's arithmetic: ``python -m benchmarks.kernel``.

The limit is a loop of nothing but multiply-adds on vector registers. Run it on a quiet Linux machine.
"""

import os
import time
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch as th
from numba.extending import intrinsic
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders.with_any_release import family_update, ippo
from sb3_marl.kernels.conditions import SWITCH
from sb3_marl.kernels.instructions import Code
from sb3_marl.kernels.vectors import FLOATS, LANES, floats_at
from sb3_marl.networks.layers import LayerStyle, StackedLayers, StackedLinear
from sb3_marl.networks.mlps import run_mlp

N_SUMS = 12
N_ROUNDS = 10**7
TURNS = 21


@intrinsic
def _multiply_adds(typing_context, room, n_rounds):
    def write(context, builder, signature, arguments):
        room, n_rounds = arguments
        code = Code(builder)
        places = [builder.gep(room, [n_rounds.type(number * LANES)]) for number in range(N_SUMS)]
        sums = [code.variable() for _ in places]
        for place, total in zip(places, sums, strict=True):
            builder.store(code.load(place), total)
        factor = code.broadcast(room)
        for _ in code.blocks(n_rounds, [1]):
            for total in sums:
                code.add_product(total, builder.load(total), factor)
        for place, total in zip(places, sums, strict=True):
            code.store(place, builder.load(total))

    return numba.void(FLOATS, numba.int64), write


@numba.njit
def spin(room: np.ndarray) -> None:
    _multiply_adds(floats_at(np.int64(room.ctypes.data), 0), N_ROUNDS)


def passes(widths: list[int], n_slots: int, n_samples: int, style: LayerStyle) -> Callable[[], object]:
    """Ten times forward and back."""
    layers = [StackedLinear(n_slots, *widths[:2], hidden=True), StackedLayers(n_slots, widths[1:], style)]
    parameters = list(nn.ModuleList(layers).parameters())
    inputs = th.randn(n_slots, widths[0], n_samples)
    return lambda: [th.autograd.grad(run_mlp(layers, inputs).sum(), parameters) for _ in range(10)]


WORK = {
    "18, 64, 64, 5 with tanh; 3,072 samples": partial(passes, [18, 64, 64, 5], 1, 3072, LayerStyle(nn.Tanh)),
    "72, 64, 64, 1; 3 x 256": partial(passes, [72, 64, 64, 1], 3, 256, LayerStyle()),
    "72, 64, 64, 1; 3 x 1,024": partial(passes, [72, 64, 64, 1], 3, 1024, LayerStyle()),
    "72, 64, 64, 1 with LayerNorm; 3 x 256": partial(passes, [72, 64, 64, 1], 3, 256, LayerStyle(layer_norm=True)),
    "72, 256, 256, 1; 3 x 256": partial(passes, [72, 256, 256, 1], 3, 256, LayerStyle()),
    "MADDPG's update, batch 256": partial(family_update, "maddpg", 256, False),
    "MADDPG's update, batch 1024": partial(family_update, "maddpg", 1024, False),
    "IPPO's training, 128 copies": partial(ippo, 128, 32, False),
}


def seconds(work: Callable[[], object], switch: str = "1") -> float:
    os.environ[SWITCH] = switch
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    th.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    at_the_limit = partial(spin, np.zeros(N_SUMS * LANES, np.float32))
    at_the_limit()
    for title, prepare in WORK.items():
        work = prepare()
        seconds(work, "0")
        with FlopCounterMode(display=False) as counter:
            work()
        seconds(work)
        turns = [(seconds(work, "0"), seconds(work), seconds(at_the_limit)) for _ in range(TURNS)]
        in_torch, in_kernel, spinning = np.array(turns).T
        limit = 2 * N_SUMS * LANES * N_ROUNDS / spinning
        share = np.median(counter.get_total_flops() / in_kernel / limit)
        ratio = np.median(in_torch / in_kernel)
        print(f"{title}: {ratio:.2f}x torch, {share:.0%} of {np.median(limit) / 1e9:.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    main()
