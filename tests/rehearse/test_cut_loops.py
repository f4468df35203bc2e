import pytest
import shortened

pytestmark = pytest.mark.one_build
rehearse = shortened.fixture()


def test_a_long_loop_skips_to_its_rare_branches_and_its_end(rehearse):
    outcome = rehearse("""
        class Trainer:
            every, done = 70_000, 0
            def maybe_save(self, step):
                if step % self.every == 0 and step > 0:
                    torch.save(model, "model.pt"); say("saved", step)
            def fit(self, steps):
                optimizer, losses = make_optimizer(), []
                for step in range(steps):
                    train(optimizer=optimizer); losses.append(0.5)
                    self.done += 1
                    self.maybe_save(step)
                    due = (self.done + 1) % 500_000 == 0
                    if not due:
                        continue
                    say("evaluated", self.done)
                say(step, self.done, len(losses))
        Trainer().fit(999_000)
    """)
    assert outcome.said == [["saved", 70_000], ["evaluated", 499_999], [998_999, 999_000, 999_000]]
    assert outcome.coverage["updates"] < 15
    assert "Saving ran." in outcome.coverage["covered"]
    assert outcome.last("cut")["loader_batches"] == 999_000


@pytest.mark.parametrize(
    "starts",
    ["range(0, size, 35)", "list(range(0, size, 35))", "(it for it in range(0, size, 35))"],
)
def test_corpus_slices_end_with_the_short_one_and_need_no_optimizer(rehearse, starts):
    outcome = rehearse(f"""
        size = 35 * 200_000 + 4
        corpus = torch.ones(1, 1).expand(size, 1)
        for batch, start in enumerate({starts}):
            x = corpus[start : start + 35]
            train(x)
        say(batch, len(x))
    """)
    assert outcome.said == [[200_000, 4]]
    assert outcome.coverage["enough"]
    assert outcome.coverage["backward_passes"] < 10


@pytest.mark.parametrize("test", ["True", "step < 600_000"])
def test_a_while_loop_evaluates_saves_and_ends_by_its_own_test(rehearse, test):
    outcome = rehearse(f"""
        optimizer, step = make_optimizer(), 0
        while {test}:
            if step % 2000 == 0:
                with torch.no_grad(): model(torch.ones(1))
                if step > 0 and step < 3000: say("saved", step)
            for micro_step in range(5):
                train()
            optimizer.step()
            step += 1
            if step > 600_000:
                break
        say(step)
    """)
    assert outcome.said == [["saved", 2000], 600_001 if test == "True" else 600_000]
    assert outcome.coverage["updates"] < 20
    assert outcome.coverage["backward_passes"] == 5 * outcome.coverage["updates"]


def test_a_loop_with_no_end_is_left_for_the_code_after_it(rehearse):
    outcome = rehearse("""
        def main():
            while time.time() > 0:
                with torch.autocast("cpu"):
                    train()
            say(torch.is_autocast_enabled("cpu"))
        main()
    """)
    assert outcome.said == [False]
    assert outcome.coverage["stopped"] == ""


def test_a_script_that_is_only_an_endless_loop_is_stopped(rehearse):
    coverage = rehearse("while True: train()").coverage
    assert "repeats itself" in coverage["stopped"]
    assert coverage["enough"]


def test_short_loops_and_a_models_own_loops_are_left_whole(rehearse):
    outcome = rehearse("""
        class Unrolled(nn.Module):
            def forward(self, x):
                outputs = []
                for t in range(50):
                    outputs.append(model(x) + t)
                return torch.stack(outputs)
        unrolled, steps = Unrolled(), 0
        for step in range(20):
            y = unrolled(torch.ones(1)); y.sum().backward(); steps += 1
        say(steps, len(y.unique()))
    """)
    assert outcome.said == [[20, 50]]
    assert outcome.coverage["not_covered"] == []


def test_steering_keeps_no_tensor_alive(rehearse):
    outcome = rehearse("""
        import weakref
        def main():
            for step in range(3):
                if step:
                    del y
                    say(previous() is None)
                y = model(torch.ones(1)); y.sum().backward(); previous = weakref.ref(y)
            return previous
        say(main()() is None)
    """)
    assert outcome.said == [True] * 3


def test_every_epoch_runs(rehearse):
    outcome = rehearse("""
        optimizer, loader = make_optimizer(), DataLoader(Numbers(1000))
        for e in range(120):
            for x in loader: train(x, optimizer)
            say(e)
    """)
    assert outcome.said == list(range(120))


def test_short_of_time_epochs_skip_to_their_branches_and_the_last(rehearse):
    script = """
        optimizer, loader = make_optimizer(), DataLoader(Numbers(1000))
        for epoch in range(900):
            if epoch == 600: say("unfrozen")
            for x in loader: train(x, optimizer)
            time.sleep(0.05)
        say(epoch)
    """
    outcome = rehearse(script, budget=3)
    assert outcome.said == ["unfrozen", 899]
    assert any("other epochs" in sentence for sentence in outcome.coverage["not_covered"])


def test_the_deadline_before_the_second_update_is_not_enough(rehearse):
    script = """
        optimizer = make_optimizer()
        for i, x in enumerate(DataLoader(Numbers(10**6))):
            train(x); time.sleep(0.01)
            if i % 5000 == 0: optimizer.step()
    """
    coverage = rehearse(script, budget=0.5).coverage
    assert "time budget" in coverage["stopped"]
    assert (coverage["updates"], coverage["enough"]) == (1, False)


def test_all_batches_runs_every_slice(rehearse):
    outcome = rehearse(
        "total = 0\nfor i in range(300):\n train(); total += i; time.sleep(0.01)\nsay(total)",
        all_batches=True,
    )
    assert outcome.said == [sum(range(300))]
    assert "300/300" in outcome.errors


def test_a_branch_that_remembers_its_last_turn_is_reached(rehearse):
    outcome = rehearse("""
        state, last_evaluation = {"tokens": 0}, 0
        for step in range(10**6):
            train(); state["tokens"] += 4096
            if step - last_evaluation >= 600_000:
                say(step); last_evaluation = step
            if state["tokens"] > 3e9: break
        say(step)
    """)
    assert outcome.said == [600_000, 732_421]


def test_a_generator_that_starts_over_reaches_the_loops_own_exit(rehearse):
    outcome = rehearse("""
        def slices():
            while True:
                for start in range(0, 7000, 2):
                    yield start
        for step, start in enumerate(slices()):
            train(); time.sleep(0.002)
            if step == 90_000: break
        say(step)
    """)
    assert outcome.said == [90_000]


@pytest.mark.parametrize(("warm_up", "enough"), [(500, True), (10**7, False)])
def test_a_loop_that_fills_a_buffer_first_goes_on_until_it_trains(rehearse, warm_up, enough):
    script = f"""
        import collections
        optimizer, memory = make_optimizer(), collections.deque()
        for step in range(10**7 - 1):
            with torch.no_grad(): memory.append(model(torch.ones(1)))
            if len(memory) < {warm_up}: continue
            train(optimizer=optimizer)
    """
    coverage = rehearse(script, budget=60 if enough else 2).coverage
    assert (coverage["updates"] >= 2, coverage["enough"]) == (enough, enough)
