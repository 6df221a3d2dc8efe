"""The C engine built in other ways: for every instruction set, with sanitizers, and without OpenMP.

Needs Debian's clang, libomp-dev, gcc-aarch64-linux-gnu, qemu-user and libsimde-dev, on x86-64 with AVX2.
"""

import pytest
from hypothesis import given, settings

from lstmext.backends import cpu
from lstmext.formats.common.chain import chain_of
from lstmext.ir.quantised import quantised_matrix
from lstmext.ir.stages import Embedding

from builders import (
    QUANTISED_TOLERANCE,
    fourier_basis,
    lone_product,
    model_of,
    normal,
    spectrum_network,
    torch_layer,
    torch_model,
)
from engine_builds import build, check, encoded
from strategies import chains, networks

pytestmark = pytest.mark.builds
COMPACT = "-DLSTMEXT_COMPACT -Wno-maybe-uninitialized"  # with sizes unknown, GCC can't tell which sums are set
SANITIZE = f"-O1 {COMPACT} -fsanitize=address,undefined -fno-sanitize-recover=all"
NATIVE = [(family, name) for family in cpu.families() for name in cpu.integer_sets(family)]
EMULATED = f"-mavx2 -mfma {COMPACT} -DLSTMEXT_EMULATE_AVX512 -DLSTMEXT_EMULATE_VNNI -Wno-psabi"

# The compiler, what runs its program, and the families to run, each with its integer kernels.
BUILDS = {
    "neon": (
        "aarch64-linux-gnu-gcc -O2 -fopenmp -static",
        ["qemu-aarch64", "-cpu", "max"],
        [("neon", "neondot"), ("neon", "neon"), ("generic", "generic")],
    ),
    "emulated x86": (
        f"gcc -O1 -fopenmp {EMULATED}",
        [],
        [("avx512", "avx512vnni"), ("avx512", "avx512"), ("avx2", "avxvnni")],
    ),
    "sanitizers": (f"gcc {SANITIZE} -fopenmp", [], NATIVE),
    "clang": ("clang -O2 -fopenmp", [], NATIVE),
    "no OpenMP": ("gcc -O2", [], NATIVE[:1]),
}


@pytest.fixture(scope="module")
def cases():
    found = []

    @settings(max_examples=200)
    @given(chains() | networks() | networks())
    def add_random_spec(spec):
        found.append((model_of(spec, dtype=("float32", "float64")[len(found) % 2]), 4, 1 + len(found) % 9))

    add_random_spec()
    for batch in range(1, 15):  # every tile, for each family's panels
        found += [(torch_model(inputs=batch, hidden=hidden), 3, batch) for hidden in (batch, 8 * batch + 3)]
    found += [
        *((model_of(spectrum_network(fourier_basis(*sizes))), 200, 3) for sizes in ((64, 51), (90,), (32, 32, 0))),
        (model_of(chain_of([Embedding(normal(9, 40)), torch_layer(inputs=40, hidden=50, bidirectional=True)])), 5, 11),
        (torch_model(hidden=60, layers=2), 30, 70),
        (torch_model(hidden=130, layers=2, bidirectional=True), 70, 2),
        (torch_model(hidden=70, layers=3), 200, 1),
        (torch_model(inputs=40, hidden=401, projection=300), 30, 1),
    ]
    return encoded(found)


@pytest.fixture(scope="module")
def quantised_cases():
    found = []
    for precision in QUANTISED_TOLERANCE:
        for rows in range(1, 15):
            weights = quantised_matrix(normal(13 * rows, 5 * rows - 3, seed=rows), precision)
            found += [(lone_product(weights), steps, rows) for steps in (1, 5)]
        peaked = quantised_matrix(normal(70, 90), precision)
        peaked.input_scales[1:] /= 3  # Some rows then have a peak, and some don't.
        found += [
            (lone_product(peaked), 5, 7),
            (torch_model(precision=precision, inputs=17, hidden=61, layers=2), 6, 9),
            (torch_model(precision=precision, inputs=3, hidden=130, bidirectional=True), 20, 2),
            (torch_model(precision=precision, inputs=1030, hidden=90, projection=70), 9, 1),
        ]
    return encoded(found)


@pytest.mark.parametrize("name", BUILDS)
def test_matches_the_reference_with_the_same_bits(tmp_path, cases, quantised_cases, name):
    compiler, launcher, kernels = BUILDS[name]
    driver = build(compiler, kernels, tmp_path)
    for pair in dict(kernels).items():
        check([*launcher, driver, *pair, "1"], *cases, tmp_path / "results")
    for pair in kernels:
        check([*launcher, driver, *pair, "1"], *quantised_cases, tmp_path / "results")
