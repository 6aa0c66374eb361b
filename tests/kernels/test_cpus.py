"""The two matrix products, which are all that differs between CPUs, for each width of vector.

``python -m tests.kernels.test_cpus`` checks them for the CPU that Numba builds for. To run all of the kernel's tests
for another one, set ``NUMBA_CPU_NAME`` and an empty ``NUMBA_CPU_FEATURES``.
"""

import os
import re
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import pytest
from llvmlite import binding

from sb3_marl.kernels import vectors
from tests.helpers import ROOT, run_python

KERNELS = ROOT / "sb3_marl" / "kernels"
X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"
HOST_FEATURES = binding.get_host_cpu_features()
on_x86 = pytest.mark.skipif("sse2" not in HOST_FEATURES, reason="it needs an x86 CPU")


def products():
    """Both, built from fresh copies of the modules that read ``vectors.LANES``."""
    instructions = SimpleNamespace(**runpy.run_path(KERNELS / "instructions.py"))
    with mock.patch.dict(sys.modules, {"sb3_marl.kernels.instructions": instructions}):
        module = runpy.run_path(KERNELS / "products.py")
    multiply = module["multiply"]
    add_dot_products = module["add_dot_products"]
    at = vectors.floats_at

    @numba.njit("void(int64, int64, int64, int64, int64, int64, int64, int64)", no_cfunc_wrapper=True)
    def both(outputs, inputs, weight, bias, dots, n_outputs, n_inputs, width):
        shape = n_outputs, n_inputs, width
        multiply(at(outputs, 0), at(inputs, 0), shape, (at(weight, 0), n_inputs, 1), (at(bias, 0), 1), False)
        add_dot_products(at(dots, 0), at(outputs, 0), at(inputs, 0), shape)

    return both


def check(both):
    rng = np.random.default_rng(0)
    for n_outputs, n_inputs in [(1, 1), (11, 7), (64, 18)]:
        # Sums of small whole numbers are exact in any order.
        shapes = [(n_outputs, 96), (n_inputs, 96), (n_outputs, n_inputs), (n_outputs, 1), (n_outputs, n_inputs)]
        outputs, inputs, weight, bias, dots = arrays = [rng.integers(-3, 4, s).astype(np.float32) for s in shapes]
        before = dots.copy()
        both(*(array.ctypes.data for array in arrays), n_outputs, n_inputs, 96)
        np.testing.assert_array_equal(outputs, weight @ inputs + bias)
        np.testing.assert_array_equal(dots, before + outputs @ inputs.T)


@pytest.mark.parametrize(
    ("triple", "name", "features", "lanes"),
    [
        (X86, "skylake-avx512", "", 16),
        (X86, "icelake-server", "", 16),
        (X86, "skylake-avx512", "-avx512f", 8),
        (X86, "haswell", "", 8),
        (X86, "generic", "", 4),
        (ARM, "neoverse-n1", "", 4),
    ],
)
def test_each_cpu_gets_its_widest_vectors(triple, name, features, lanes):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert vectors.lanes_of(triple, name, features) == lanes


@on_x86
@pytest.mark.parametrize(("name", "feature", "lanes"), [("skylake-avx512", "avx512vl", 16), ("haswell", "avx2", 8)])
def test_the_products_are_right_for_a_named_cpu(name, feature, lanes):
    if not HOST_FEATURES.get(feature):
        pytest.skip(f"this CPU cannot run {feature}")
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""}
    assert run_python("-m", __name__, env=variables).strip() == f"{lanes} lanes"


@pytest.mark.parametrize(
    ("lanes", "triple", "name", "instruction"),
    [(16, X86, "skylake-avx512", r"vfmadd\w+\s.*zmm"), (4, ARM, "neoverse-n1", r"fmla\s+v\d+\.4s")],
)
def test_other_widths_are_right_and_become_their_cpus_instructions(lanes, triple, name, instruction, monkeypatch):
    """LLVM splits a vector that is too wide for this CPU, so the same arithmetic runs anywhere."""
    monkeypatch.setattr(vectors, "LANES", lanes)
    both = products()
    check(both)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = re.sub(r'"target-\w+"="[^"]*"|^target .*', "", both.inspect_llvm(both.signatures[0]), flags=re.MULTILINE)
    machine = binding.Target.from_triple(triple).create_target_machine(name)
    assert len(re.findall(instruction, machine.emit_assembly(binding.parse_assembly(source)))) >= 24


if __name__ == "__main__":
    check(products())
    print(vectors.LANES, "lanes")
