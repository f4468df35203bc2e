"""A part of the sweep in benchmarks/opinfo.py."""

import pytest

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


@pytest.fixture(scope="module")
def opinfo():
    import torch

    # Importing torch's test helpers seeds it, and freezes its backends' flags.
    with torch.random.fork_rng(devices=[]), torch.backends.__allow_nonbracketed_mutation():
        import opinfo
    return opinfo


def test_operators_match_the_cpu_and_refuse_bad_input(opinfo, switch_on):
    switch_on("a100")
    ops = [op for op in opinfo.op_db if not op.name.startswith(opinfo.CUDA_ONLY)]
    shapes, errors = opinfo.sweep_shapes(ops[::6]), opinfo.sweep_errors(ops)
    assert shapes.total > 100
    assert shapes.share >= 0.98, shapes.failures
    assert errors.total > 600
    assert errors.share >= 0.98, errors.failures
