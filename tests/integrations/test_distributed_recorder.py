"""The recorder in two processes, under DDP and FSDP2, against the same weights in one process.

Each launch is costly, so one launch runs all the checks.
"""

import copy
import json
import warnings
from datetime import timedelta

import pytest
import schedulefree
import torch
from accelerate.data_loader import BatchSamplerShard
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from stability_gap import InputError, Recorder, RunWarning
from stability_gap.recording import recorder as recorder_module
from stability_gap.runs import store

INPUTS = torch.randn(101, 6, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)
TEST = (INPUTS, LABELS)
F1 = MulticlassF1Score(3, sync_on_compute=False)
SCORES = {
    "accuracy": ("accuracy", lambda outputs: 100 * (outputs.argmax(1) == LABELS).double().mean()),
    "loss": ("loss", lambda outputs: functional.cross_entropy(outputs, LABELS)),
    "f1": (MulticlassF1Score(3), lambda outputs: F1.clone()(outputs, LABELS)),
}


def network():
    """Seven units do not shard evenly, and each rank gets its own statistics of batch norm."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 3))
    model.register_buffer("mask", torch.ones(2, 3, dtype=torch.bool).T)
    return model


def replicated():
    return nn.parallel.DistributedDataParallel(network())


def sharded(shape=(2,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    model = network()
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def weights_on_rank_0(weights):
    whole = {
        name.removeprefix("module."): value.full_tensor() if hasattr(value, "to_local") else value
        for name, value in weights.items()
    }
    shared = [copy.deepcopy(whole)]
    distributed.broadcast_object_list(shared)
    return shared[0]


def update(model, optimizer, shift=0):
    share = slice(distributed.get_rank(), None, 2)
    optimizer.zero_grad()
    functional.cross_entropy(model(INPUTS[share]), (LABELS[share] + shift) % 3).backward()
    optimizer.step()


def train(model, recorder=None, test=TEST):
    """Train two tasks of five steps, and return each step's weights."""
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    history = [weights_on_rank_0(model.state_dict())]
    for task in range(2):
        if recorder:
            recorder.start_task(test)
        for _ in range(5):
            update(model, optimizer, task)
            if recorder:
                recorder.step()
            history.append(weights_on_rank_0(model.state_dict()))
    if recorder:
        recorder.close()
    return history


@torch.no_grad()
def assert_curve(recorder, history, score="loss"):
    steps, values = store.read_run(recorder.folder).curves.task(0)
    assert {0, 4, 5, 9, 10} <= set(steps)
    for step, value in zip(steps, values, strict=True):
        (model := network()).load_state_dict(history[step])
        expected = float(SCORES[score][1](model.eval()(INPUTS)))
        assert value == pytest.approx(expected, rel=1e-5)


def check_scores(folder, rank):
    for make in (replicated, sharded):
        plain = train(make())
        for name, (score, _) in SCORES.items():
            model = make()
            options = {"distributed": make is replicated, "every": 1 if name == "f1" else 3}
            place = folder / make.__name__
            recorder = Recorder(model, place, score=score, seed=rank, batch_size=40, **options)
            history = train(model, recorder)
            torch.testing.assert_close(history, plain, rtol=0, atol=0)
            assert_curve(recorder, history, name)
            assert recorder.summary().startswith("Verdict")
    assert len(store.find_runs([folder])) == 6


def check_shares(folder, rank):
    """Three batches of ours become four. The user's own stay whole, so rank 1 repeats one."""
    batches = list(zip(INPUTS.split(40), LABELS.split(40), strict=True))
    texts = [({"x": x, "text": "a"}, int(y)) for x, y in zip(INPUTS, LABELS, strict=True)]
    whole = [[40, 21], [40, 21]]
    for test, expected in [(TEST, [[20, 40], [20, 21]]), (batches, whole), (texts, whole)]:
        sizes = []

        def forward(model, inputs, task, sizes=sizes):
            inputs = inputs["x"] if isinstance(inputs, dict) else inputs
            sizes.append(len(inputs))
            return model(inputs)

        model = sharded()
        options = {"forward": forward, "batch_size": 40, "overwrite": True}
        recorder = Recorder(model, folder, score="loss", **options)
        assert_curve(recorder, train(model, recorder, test))
        assert sizes[:2] == expected[rank]


def check_test_data_that_differ_between_the_ranks(folder, rank):
    def first_value(test):
        recorder = Recorder(replicated(), folder, score="loss", distributed=True)
        recorder.start_task(test)
        recorder.abort(KeyboardInterrupt())
        return recorder.latest[0]

    dataset = TensorDataset(*TEST)
    own = torch.Generator().manual_seed(rank)
    order = torch.randperm(101, generator=own)
    of_accelerate = BatchSamplerShard(BatchSampler(range(101), 10, False), 2, rank)
    expected = pytest.approx(SCORES["loss"][1](network().eval()(INPUTS)).item())
    with warnings.catch_warnings(action="error", category=RunWarning):
        assert first_value(DataLoader(dataset, 10, sampler=DistributedSampler(dataset))) == expected
        assert first_value(DataLoader(dataset, batch_sampler=of_accelerate)) == expected
        assert first_value(DataLoader(dataset, 10, shuffle=True, generator=own)) == expected
        assert first_value((INPUTS[order], LABELS[order])) == expected
    with pytest.warns(RunWarning, match="only those of rank 0"):
        assert first_value((INPUTS[rank:], LABELS[rank:])) == expected


def check_other_forms_of_fsdp2(folder, rank):
    for options in ({"shape": (1, 2)}, {"reshard_after_forward": False}):
        model = sharded(**options)
        recorder = Recorder(model, folder, score="loss", every=3, overwrite=True)
        assert_curve(recorder, train(model, recorder))
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(nn.Linear(6, 3), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def own(model):
        return {"old": functional.cross_entropy(model(INPUTS).float(), LABELS) + rank}

    with Recorder(model, folder, score="loss", evaluate=own, name="own") as recorder:
        recorder.start_task(TEST)
        recorder.step()
    assert recorder.latest[0] == pytest.approx(recorder.latest[1])


def check_rank_0_alone(folder, rank):
    model = replicated()
    recorder = Recorder(model, folder, score="loss", every=3) if rank == 0 else None
    history = train(model, recorder)
    torch.testing.assert_close(history, train(replicated()), rtol=0, atol=0)
    if recorder:
        assert_curve(recorder, history)


def check_budget_and_resume(folder, rank):
    model, seen = sharded(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    options = {"score": "loss", "budget": 0.1, "on_breach": seen.append}
    first = Recorder(model, folder, **options)
    first.start_task(TEST)
    first.start_task(None)
    while not seen:
        good = weights_on_rank_0(model.state_dict())
        update(model, optimizer, shift=1)
        first.step()
    state = first.state_dict()
    first.abort(KeyboardInterrupt())
    with Recorder(model, folder, **options | {"on_breach": lambda _: rank == 1}) as recorder:
        recorder.load_state_dict(state, [TEST])
        for _ in range(3):
            update(model, optimizer, shift=1)
            recorder.step()
    assert store.read_run(recorder.folder).record["steps"] == seen[0].step + 1
    recorder.budget.restore()
    torch.testing.assert_close(weights_on_rank_0(model.state_dict()), good, rtol=0, atol=0)
    (file,) = recorder.folder.glob("*.pt")
    torch.testing.assert_close(torch.load(file), good, rtol=0, atol=0)


def check_failures(folder, rank):
    def fail(module, inputs):
        if rank == 1:
            raise MemoryError("no room")

    for make in (replicated, sharded):
        model = make()
        recorder = Recorder(model, folder, distributed=True, name=make.__name__)
        with pytest.raises((RuntimeError, MemoryError), match="no room"), recorder:
            recorder.start_task(TEST)
            getattr(model, "module", model)[2].register_forward_pre_hook(fail)
            recorder.step()
        if rank == 0:
            assert "rank 1" in json.loads((recorder.folder / store.UNFINISHED).read_text())["error"]
    with pytest.raises(InputError, match="Cannot write"):
        Recorder(sharded(), folder.parent / "meeting" / "below a file")


def check_refusals(folder, rank):
    model = sharded()
    optimizer = schedulefree.SGDScheduleFree(model.parameters(), 0.1)
    with pytest.raises(InputError, match="averaged weights"):
        Recorder(model, folder, name="averaged", optimizer=optimizer).start_task(TEST)
    split = parallelize_module(nn.Linear(6, 4), init_device_mesh("cpu", (2,)), ColwiseParallel())
    with pytest.raises(InputError, match="tensor parallelism"):
        Recorder(split, folder)
    if rank == 0:
        recorder_module.MEETING_SECONDS = 1
        with pytest.raises(InputError, match="Every rank must have"):
            Recorder(model, folder)
        recorder_module.MEETING_SECONDS = 100


def check_a_rank_that_dies(folder, rank):
    recorder = Recorder(sharded(), folder)
    recorder.start_task(TEST)
    recorder.step()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"closed|reset"), recorder:
            recorder.step()
        assert len((recorder.folder / "partial.csv").read_text().splitlines()) == 3


def test_two_processes(tmp_path, in_two_processes):
    checks = [value for name, value in globals().items() if name.startswith("check_")]

    def work(rank):
        meeting = f"file://{tmp_path}/meeting"
        distributed.init_process_group("gloo", meeting, timedelta(seconds=100), 2, rank)
        for check in checks:
            distributed.barrier()
            check(tmp_path / check.__name__, rank)

    in_two_processes(work)
