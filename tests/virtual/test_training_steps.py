"""The ways in which scripts take a training step."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torchtriage import MicroBatcher

pytestmark = pytest.mark.one_build


@pytest.fixture(params=[False, True], ids=["deferred", "values"])
def machine(switch_on, request):
    return switch_on("t4", values=request.param)


def batch(*shape):
    return torch.randn(*shape).cuda()


def test_autocast_follows_cudas_lists(machine):
    with torch.autocast("cuda"):
        product = batch(4, 4) @ batch(4, 4)
        assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(product.sigmoid(), product.sigmoid())


def test_optimizers_step_under_a_scaler(machine, subtests):
    adam, sgd = torch.optim.AdamW, torch.optim.SGD
    for kind, options in [
        (adam, {}),
        (adam, {"fused": True}),
        (adam, {"foreach": False, "amsgrad": True}),
        (adam, {"capturable": True}),
        (sgd, {"momentum": 0.9}),
        (sgd, {"momentum": 0.9, "fused": True}),
        (torch.optim.RMSprop, {}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
        (torch.optim.NAdam, {}),
    ]:
        with subtests.test(f"{kind.__name__} {options}"):
            model = nn.Sequential(nn.Linear(40, 40), nn.LayerNorm(40), nn.GroupNorm(2, 40)).cuda()
            optimizer = kind(model.parameters(), lr=1e-3, **options)
            scaler = torch.amp.GradScaler(init_scale=4, growth_interval=2)
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast("cuda"):
                    loss = model(batch(3, 40)).square().mean()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 8
            assert len(optimizer.state) == 6


def test_a_step_before_backward_is_noticed(machine):
    critic, samples = nn.Linear(8, 1).cuda(), batch(4, 8).requires_grad_()
    generator_loss = critic(samples).mean()
    critic(samples).sum().backward()
    torch.optim.SGD(critic.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        generator_loss.backward()


def test_lazy_modules(machine):
    model = nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)).cuda()
    model(batch(2, 3, 8)).sum().backward()
    assert (model[2].weight.grad.shape, model[2].weight.is_cuda) == ((2, 6), True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients(machine, kind):
    table = nn.Embedding(50, 4, sparse=True).cuda()
    optimizer = kind(table.parameters(), lr=0.1)
    for _ in range(2):
        table(torch.tensor([3, 7, 3]).cuda()).sum().backward()
        optimizer.step()
    gradient = table.weight.grad
    assert (gradient.is_sparse, gradient.is_cuda) == (True, True)
    assert gradient.coalesce().indices().tolist() == [[3, 7]]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_products(machine, layout):
    adjacency = torch.eye(4).to_sparse(layout=layout).cuda()
    features = batch(4, 3).requires_grad_()
    product = torch.sparse.mm(adjacency, features)
    product.sum().backward()
    assert torch.equal(product, features)
    assert features.grad.shape == (4, 3)
    assert adjacency.cpu().to_dense().tolist() == torch.eye(4).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_memory(machine, reentrant):
    blocks = [nn.Sequential(*[nn.Tanh()] * 6, nn.Dropout()) for _ in range(6)]
    peaks = []
    for run in (nn.Module.__call__, lambda *call: checkpoint(*call, use_reentrant=reentrant)):
        machine.memory[0].reset()
        hidden = batch(64, 64).requires_grad_()
        for block in blocks:
            hidden = run(block, hidden)
        hidden.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < peaks[0] / 2


def test_a_gradient_penalty(machine):
    critic = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LeakyReLU(), nn.MaxPool2d(2))
    images = batch(2, 1, 6, 6).requires_grad_()
    (slope,) = torch.autograd.grad(critic.cuda()(images).sum(), images, create_graph=True)
    (slope.norm() - 1).square().backward()
    assert critic[0].weight.grad.shape == (2, 1, 3, 3)


def test_per_sample_gradients(machine):
    def loss(weight, sample):
        return (sample @ weight).tanh().sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(batch(3, 2), batch(5, 3))
    assert gradients.cpu().shape == (5, 3, 2)


def test_inference_mode_and_a_default_device(machine):
    with torch.inference_mode(), torch.device("cuda"):
        counts = torch.arange(3)
        counts += 1
    assert (counts.is_cuda, counts.tolist()) == (True, [1, 2, 3])


def test_channels_last_is_kept(machine):
    images = batch(2, 3, 8, 8).to(memory_format=torch.channels_last)
    features = nn.Conv2d(3, 4, 3).cuda()(images).relu()
    assert features.is_contiguous(memory_format=torch.channels_last)


def test_split_batches_leave_room_for_the_optimizer_and_no_needless_gradient(switch_on):
    switch_on("GT 740")  # 1 GiB
    with torch.device("cuda"):
        large, unused = torch.nn.Linear(2**12, 12_000), torch.nn.Linear(1, 1)
        small = torch.nn.Sequential(*(torch.nn.Linear(2**10, 2**10) for _ in range(3)))
        words = torch.nn.Embedding(9, 2**10, sparse=True)
    batcher = MicroBatcher(torch.nn.ModuleList([large, unused, small, words]))

    def loss_of(ids):
        hidden = small(words(ids.cuda()).repeat(1, 1024, 1)).relu()
        return large(hidden[:, :4].flatten(1)).mean()

    batcher.backward(loss_of, torch.zeros(64, 1, dtype=torch.long))
    trapped = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert trapped < large.weight.nbytes  # without care, nearly three times that
    assert (unused.weight.grad, words.weight.grad.is_sparse) == (None, True)
    assert large.weight.grad is not None
