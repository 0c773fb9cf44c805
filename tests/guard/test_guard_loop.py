"""`Guard` in a user's loop: its rule by hand, and its promise under optimizers of all kinds."""

import copy
import io
import math
import re

import pytest
import schedulefree
import torch
from helpers import ROOT, SAMPLES
from torch import nn, optim
from torch.nn.functional import cross_entropy, l1_loss, mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from stability_gap import Guard, InputError, RunWarning, Score
from stability_gap.optimizers.composites import sam

ONE = torch.zeros(1, 2), torch.zeros(1, dtype=torch.long)


def on_a_plane(steers=False, momentum=0):
    """Two weights that start at 0. The old loss is the first, and `push` adds to both."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters(), 1, momentum)
    replay = tuple(map(torch.clone, ONE)) if steers else None
    options = {"score": "loss", "loss": lambda model, batch: model.weight[0, 0], "replay": replay}
    guard = Guard(model, optimizer, ONE, budget=1, **options)

    def push(length):
        model.weight.grad = torch.full((1, 2), -length)
        optimizer.step()
        return pytest.approx([guard.step(), *model.weight[0].tolist()], abs=1e-6)

    return guard, push


def test_updates_are_kept_shortened_or_undone_as_calculated_by_hand():
    guard, push = on_a_plane()
    assert push(0.8) == [0.5, 0.4, 0.4]  # An update may go to 0.75 of the budget, or add 0.5.
    assert push(0.6) == [0.7, 0.82, 0.82]  # The pace has fallen to 0.7,
    assert push(0.6) == [0, 0.82, 0.82]  # and risen to 0.91, of which even half is too much.
    assert guard.drops == pytest.approx([0.82])
    assert "Of 3 updates, it undid 1, shortened 2 and steered 0. That cost 60%" in " ".join(
        guard.summary().split()
    )
    guard.switch()
    assert push(0.4) == [1, 1.22, 1.22]


def test_steering_takes_back_only_what_harms_the_old_loss():
    guard, push = on_a_plane(steers=True)
    assert push(0.8) == [0.5, 0.4, 0.4]
    assert push(0.8) == [0.7, 0, 0.96]  # The excess loss is 0.96, and its gradient (1, 0).
    assert push(0.8) == [0.91, 0, 1.688]
    assert guard.record()["steered"] == 2


def test_steering_begins_beyond_three_tenths_of_the_budget():
    _, push = on_a_plane(steers=True)
    assert push(0.25) == [1, 0.25, 0.25]
    assert push(0.1) == [1, 0.35, 0.35]
    assert push(0.1) == [1, 0, 0.45]


@pytest.mark.parametrize(("undone", "batches"), [(1, 1), (2, 2), (3, 3), (5, 3)])
def test_a_lower_pace_steers_by_the_sum_of_more_batches(undone, batches):
    """The loss is linear, so Polyak's step projects the weights off the sum of the examples."""
    model, drawn = nn.Embedding(1, 2, sparse=True), []
    nn.init.zeros_(model.weight)

    def loss(model, batch):
        if torch.is_grad_enabled():
            drawn.append(batch[0][0])
        return model(batch[1])[0] @ batch[0][0]

    rows = torch.stack([torch.ones(1000), torch.linspace(0, 1, 1000)], 1)
    replay = rows, torch.zeros(1000, dtype=torch.long)
    optimizer = optim.SGD(model.parameters(), 1)
    guard = Guard(model, optimizer, ONE, 1, replay=replay, score="loss", loss=loss, batch_size=1)
    for length in [math.nan] * undone + [1.0]:
        drawn.clear()
        model.weight.grad = torch.full((1, 2), -length)
        optimizer.step()
        guard.step()
    assert len({row[1].item() for row in drawn}) == len(drawn) == batches
    moved, total = torch.full((2,), 0.7**undone), sum(drawn)
    assert_close(model.weight[0], moved - (moved @ total) / (total @ total) * total)


@pytest.mark.parametrize("wild", [100.0, math.nan])
def test_a_wild_gradient_leaves_no_trace_in_the_momentum(wild):
    _, push = on_a_plane(momentum=0.5)
    assert push(0.1) == [1, 0.1, 0.1]
    assert push(wild) == [0, 0.1, 0.1]
    assert push(0.1) == [0.7, 0.205, 0.205]


def test_a_momentum_that_the_probe_rejects_does_not_stay_for_good():
    _, push = on_a_plane(momentum=0.5)
    assert push(0.5) == [1, 0.5, 0.5]
    assert push(0.25) == [1, 1, 1]  # At the limit, with a momentum of 0.5.
    assert push(-0.15) == [0, 1, 1]  # It would move by 0.1, and would so each time if undone.
    assert push(-0.15) == [0, 1, 1]
    assert push(-0.15) == [0.49, 0.951, 0.951]  # The momentum has gone on: 0.05 - 0.15.


def test_it_says_when_the_budget_keeps_the_new_task_from_being_learnt():
    guard, push = on_a_plane()
    with pytest.warns(RunWarning, match="keeps the new task from being learnt"):
        for _ in range(55):
            push(1.0)
    assert "from being learnt" in " ".join(guard.summary().split())


def task(seed, size, turned=False):
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    inputs[:, 5] = 2.0 * turned
    return inputs, inputs[:, 2:5].argmax(1) if turned else inputs[:, :3].argmax(1)


OLD, PROBE, NEW = task(0, 400), task(1, 200), task(2, 400, turned=True)
MIXED = [torch.cat([old[:100], new]) for old, new in zip(OLD, NEW, strict=True)]
OPTIMIZERS = {
    "nag": lambda p: optim.SGD(p, 0.3, 0.9, nesterov=True),
    "fused adam": lambda p: optim.AdamW(p, 0.05, fused=True),
    "lbfgs": lambda p: optim.LBFGS(p, 0.5, max_iter=2),
    "sam": lambda p: sam(p, 0.3, 0.9, 0.05),
    "schedule-free": lambda p: schedulefree.AdamWScheduleFree(p, 0.1),
}


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 3))
    optimizer = optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        cross_entropy(model(OLD[0]), OLD[1]).backward()
        optimizer.step()
    return model


class Loop:
    """Training on the new task and a few old examples, with a schedule."""

    def __init__(self, model, name):
        self.model = copy.deepcopy(model)
        self.optimizer = OPTIMIZERS[name](self.model.parameters())
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        getattr(self.optimizer, "train", list)()

    def closure(self):
        self.optimizer.zero_grad()
        loss = cross_entropy(self.model(MIXED[0]), MIXED[1])
        loss.backward()
        return loss

    def update(self):
        self.closure()
        self.optimizer.step(self.closure)
        self.schedule.step()

    def accuracy(self, data):
        model, optimizer = copy.deepcopy((self.model, self.optimizer))
        if isinstance(optimizer, schedulefree.AdamWScheduleFree):
            optimizer.eval()
        return 100 * (model.eval()(data[0]).argmax(1) == data[1]).double().mean().item()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_probe_stays_within_the_budget(pretrained, name):
    loop, plain = Loop(pretrained, name), Loop(pretrained, name)
    baseline = loop.accuracy(PROBE)
    guard = Guard(loop.model, loop.optimizer, PROBE, budget=8, replay=OLD)
    lowest = baseline
    for _ in range(15):
        plain.update()
        lowest = min(lowest, plain.accuracy(PROBE))
        loop.update()
        guard.step()
        assert guard.drops == pytest.approx([baseline - loop.accuracy(PROBE)])
        assert guard.drops[0] <= 8
    assert baseline - lowest > 16
    assert loop.schedule.get_last_lr() == plain.schedule.get_last_lr()


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
def test_only_steering_gets_a_conflicting_task_learnt(pretrained):
    reached = []
    for replay in (None, OLD):
        loop = Loop(pretrained, "nag")
        guard = Guard(loop.model, loop.optimizer, PROBE, budget=8, replay=replay)
        for _ in range(80):
            loop.update()
            guard.step()
        reached.append(loop.accuracy(NEW))
    assert reached[0] < 50 < 80 < reached[1]


@pytest.mark.parametrize("name", ["fused adam", "schedule-free"])
def test_a_wide_budget_changes_no_bit_and_no_random_state(pretrained, name):
    loop, plain = Loop(pretrained, name), Loop(pretrained, name)
    before = torch.get_rng_state()
    guard = Guard(loop.model, loop.optimizer, PROBE, budget=1000, replay=OLD)
    for _ in range(5):
        plain.update()
        loop.update()
        assert guard.step() == 1
    assert_close(loop.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(before, torch.get_rng_state())


def test_batch_norms_statistics_are_undone_also_when_a_scaler_skips_the_step(pretrained):
    loop = Loop(pretrained, "fused adam")
    scaler = torch.amp.GradScaler("cpu")
    guard = Guard(loop.model, loop.optimizer, PROBE, budget=1)
    scaler.scale(math.inf * loop.model(1000 * NEW[0]).sum()).backward()
    scaler.step(loop.optimizer)
    assert guard.step() == 0
    assert_close(loop.model.state_dict(), pretrained.state_dict(), rtol=0, atol=0)


def test_each_task_has_the_budget_to_itself_in_any_score():
    """The first probe gains what the second loses, so their mean would show nothing."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters(), 0.05)
    inputs = torch.ones(4, 1)
    error = Score("error", higher_is_better=False, unit="cm", function=l1_loss)
    guard = Guard(model, optimizer, (inputs, 5 * inputs), budget=0.25, score=error)
    guard.switch((inputs, -5 * inputs))
    for _ in range(15):
        optimizer.zero_grad()
        mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        guard.step()
    assert 0.2 < model.weight.item() <= 0.25
    assert guard.drops == pytest.approx([-model.weight.item(), model.weight.item()], abs=1e-6)


def test_no_gradient_is_taken_on_the_probe(pretrained):
    loop, differentiated = Loop(pretrained, "nag"), set()

    def note(model, inputs):
        if torch.is_grad_enabled():
            differentiated.update(inputs[0][:, 0].tolist())

    loop.model.register_forward_pre_hook(note)
    guard = Guard(loop.model, loop.optimizer, PROBE, budget=2, replay=OLD)
    for _ in range(5):
        loop.update()
        guard.step()
    assert differentiated & set(OLD[0][:, 0].tolist())
    assert not differentiated & set(PROBE[0][:, 0].tolist())


def test_a_resumed_loop_is_the_unbroken_one(pretrained):
    whole, resumed, file = Loop(pretrained, "nag"), Loop(pretrained, "nag"), io.BytesIO()
    guards = [Guard(x.model, x.optimizer, PROBE, budget=4, replay=OLD) for x in (whole, resumed)]
    for _ in range(6):
        whole.update()
        guards[0].step()
    parts = whole.model, whole.optimizer, whole.schedule, guards[0]
    torch.save([part.state_dict() for part in parts], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with pytest.raises(InputError, match="Load the model and the optimizer before"):
        guards[1].load_state_dict(states[-1])
    parts = resumed.model, resumed.optimizer, resumed.schedule, guards[1]
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    for loop, guard in zip((whole, resumed), guards, strict=True):
        for _ in range(6):
            loop.update()
            guard.step()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert guards[0].record() | {"seconds": 0} == guards[1].record() | {"seconds": 0}


def test_a_state_of_format_1_goes_on():
    """The sample was saved after the second update of the steered example above."""
    guard, push = on_a_plane(steers=True)
    state = torch.load(SAMPLES / "guard_state_1.pt", weights_only=True)
    guard.load_state_dict(state)
    assert push(0.8) == [0.91, 0, 0.728]
    assert (guard.record()["updates"], guard.record()["shortened"]) == (3, 3)
    with pytest.raises(InputError, match="later release"):
        guard.load_state_dict(state | {"format_version": 2})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"budget": 0}, "budget must be above 0"),
        ({"optimizer": PROBE}, "optimizer cannot be a tuple"),
        ({"probe": None}, "needs a probe"),
        ({"probe": DataLoader(TensorDataset(*PROBE), 64, drop_last=True)}, "drop_last"),
        ({"probe": (math.nan * PROBE[0], PROBE[1])}, "no budget can count"),
        ({"replay": PROBE}, "other examples"),
        ({"replay": iter([OLD])}, "a dataset with a length"),
        ({"replay": DataLoader(TensorDataset(*OLD), sampler=SubsetRandomSampler([0]))}, "Subset"),
        ({"replay": (OLD[0], OLD[0][:, :3])}, "Pass loss="),
        ({"replay": OLD, "loss": lambda model, batch: model(batch[0])}, "one number"),
    ],
)
def test_bad_arguments_are_refused_at_once(pretrained, changes, cause):
    loop = Loop(pretrained, "nag")
    given = {"model": loop.model, "optimizer": loop.optimizer, "probe": PROBE, "budget": 1}
    with pytest.raises(InputError, match=cause):
        Guard(**given | changes)


def test_an_update_of_a_layer_that_it_has_not_seen_is_named(pretrained):
    loop = Loop(pretrained, "nag")
    loop.model[0].requires_grad_(False)
    guard = Guard(loop.model, loop.optimizer, PROBE, budget=1)
    loop.model[0].requires_grad_(True)
    with pytest.raises(InputError, match=r"Call switch\(\)"):
        guard.step()


def test_the_manuals_loop_keeps_its_budget(pretrained, capsys):
    page = (ROOT / "docs" / "guard.md").read_text(encoding="utf-8")
    loop = Loop(pretrained, "nag")
    baseline = loop.accuracy(PROBE)
    given = {"model": loop.model, "optimizer": loop.optimizer, "cross_entropy": cross_entropy}
    given |= {"held_out": PROBE, "old_train": TensorDataset(*OLD), "loader": [NEW] * 5}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], given)
    assert baseline - loop.accuracy(PROBE) <= 1 + 1e-9
    assert "Of 5 updates" in " ".join(capsys.readouterr().out.split())
