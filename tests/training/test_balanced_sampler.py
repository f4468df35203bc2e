"""The sampler in one process, and the arithmetic of shares on made-up times."""

import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from torchtriage import BalancedBatchSampler, MicroBatcher
from torchtriage.training.shares import Shares


class Loop:
    def __init__(self, samples=22, batch=4, workers=0, **options):
        self.model = nn.Linear(1, 1)
        self.batcher = MicroBatcher(self.model)
        self.sampler = BalancedBatchSampler(range(samples), batch, self.batcher, **options)
        self.loader = DataLoader(range(samples), batch_sampler=self.sampler, num_workers=workers)

    def train(self, steps=None):
        seen = []
        for batch in itertools.islice(self.loader, steps):
            self.batcher.backward(lambda ids: self.model(ids[:, None].float()).mean(), batch)
            seen += batch.tolist()
        return seen


def test_the_order_is_pytorchs_for_the_same_seed_and_epoch():
    loop, reference = Loop(seed=5), DistributedSampler(range(22), 1, 0, seed=5)
    for epoch in range(2):
        loop.sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert loop.train() == list(reference)
    assert len(loop.loader) == len(list(loop.sampler)) == 6
    assert Loop(shuffle=False).train() == list(range(22))


def test_it_resumes_after_the_last_trained_batch_despite_prefetching():
    first, second = Loop(workers=1, seed=5), Loop()
    first.sampler.set_epoch(3)
    before = first.train(steps=2)
    second.sampler.load_state_dict(json.loads(json.dumps(first.sampler.state_dict())))
    second.sampler.set_epoch(3)
    next(iter(second.loader))
    assert second.sampler.state_dict() == first.sampler.state_dict()
    assert before + second.train() == second.train() == first.train()


def test_a_state_from_the_end_of_an_epoch_leaves_nothing_of_it():
    first, second = Loop(), Loop()
    first.train()
    second.sampler.load_state_dict(first.sampler.state_dict())
    assert [len(second.train()) for _ in range(2)] == [0, 22]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (Loop(samples=23).sampler.state_dict(), "samples=23"),
        (Loop(batch=8).sampler.state_dict(), "global_batch_size=8"),
        ({"epoch": 1}, "lacks"),
    ],
)
def test_a_state_of_other_batches_is_refused(state, words):
    with pytest.raises(ValueError, match=words):
        Loop().sampler.load_state_dict(state)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="global_batch_size"):
        Loop(batch=0)
    with pytest.raises(TypeError, match="must be a MicroBatcher"):
        BalancedBatchSampler(range(4), 2, torch.nn.Identity())


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=3), st.integers(1, 14), st.integers(1, 2))
def test_shares_finish_as_soon_as_any_division_could(costs, samples, smallest):
    def seconds(shares):
        return max(share * cost for share, cost in zip(shares, costs, strict=True))

    shares = Shares(len(costs), samples, smallest).divide(samples, costs)
    assert sum(shares) == samples
    assert all(share == 0 or share >= min(smallest, samples) for share in shares)
    divisions = itertools.product(range(smallest, samples + 1), repeat=len(costs))
    best = min((seconds(other) for other in divisions if sum(other) == samples), default=None)
    assert best is None or seconds(shares) <= best * (1 + 1e-9)


def shares_over_time(costs_by_step, fixed=0):
    shares, history = Shares(2, 64, 1), []
    for costs in costs_by_step:
        history.append(shares.divide(64, shares.costs))
        shares.learn(history[-1], [fixed + n * c for n, c in zip(history[-1], costs, strict=True)])
    return history


def test_shares_follow_a_change_of_speed_but_not_a_pause_or_noise():
    history = shares_over_time([(1, 3)] * 5 + [(50, 3), (1.03, 3)] + [(1, 3)] * 5 + [(3, 1)] * 5)
    assert history[1:13] == [[48, 16]] * 12
    assert history[-1] == [16, 48]


def test_shares_converge_when_each_step_has_a_fixed_cost():
    assert shares_over_time([(1, 3)] * 20, fixed=48)[-1][1] in (16, 17, 18)
