import pytest
import torch
from torch import nn

from torchtriage.virtual.kernels import planning, shortcuts


def described(plan):
    layouts = [stand_in.layout for stand_in in plan.new]
    return plan.result, [(tuple(s), tuple(t), dtype) for s, t, dtype in layouts], plan.resized


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_shortcut_plans_what_the_meta_kernel_does(machine, monkeypatch, form, dtype):
    shortcut, taken = shortcuts.result_of, set()

    def compare(call, twins):
        result = shortcut(call, twins)
        if result is not shortcuts.UNKNOWN:
            taken.add(call.operator.family.removeprefix("_foreach_"))
            slow = planning.call_with(call, twins, torch.device("meta"))
            plans = [
                planning.plan_from_result(call, twins, planning.layouts.as_on_cuda(call, each))
                for each in (result, slow)
            ]
            assert described(plans[0]) == described(plans[1]), call.operator.name
        return result

    monkeypatch.setattr(shortcuts, "result_of", compare)
    images = torch.rand(2, 3, 4, 5, dtype=dtype, device="cuda").contiguous(memory_format=form)
    weight = nn.Parameter(images.clone())
    x = nn.BatchNorm2d(3).cuda()(weight).relu_()
    x = nn.functional.silu(x.tanh().sigmoid()).exp().log().rsqrt().neg() - images
    (x**2).backward(images)
    torch.optim.Adam([weight], foreach=True).step()
    assert taken == shortcuts.ELEMENTWISE | {"cudnn_batch_norm", "cudnn_batch_norm_backward"}


def test_calls_that_may_be_wrong_are_still_checked(machine):
    two, three = torch.ones(2, device="cuda"), torch.ones(3, device="cuda")
    for wrong in (
        lambda: torch._foreach_add_([two], [three]),
        lambda: torch._foreach_mul_([two, three], [1.0]),
        lambda: two.half().add_(two.half(), alpha=1j),
        lambda: two.long().div_(two.long()),
    ):
        with pytest.raises(RuntimeError):
            wrong()
