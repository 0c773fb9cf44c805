"""`add_remedies` and `ReplayMix` in real trainers, each beside a plain loop written by hand."""

import copy
import math
import os
from collections import Counter
from datetime import timedelta
from functools import cache
from itertools import islice

import pytest
import torch
from helpers import SAMPLES
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

from stability_gap import Guard, InputError
from stability_gap.integrations.remedies import ReplayMix, add_remedies
from stability_gap.mitigations import LPR, NGM, Balanced, Curriculum, HeadWarmup, Mitigator

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from integrations.lightning_parts import FileDDP  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402

STEPS = 6
CLIP = 0.5


def texts(seed, low, high, count):
    tokens = torch.randint(low, high, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


# Every batch of OLD is all of it, and every update has all of NEW, so no order matters.
# The probe repeats OLD, since a tiny model only learns its examples by heart.
OLD, NEW = texts(0, 0, 8, 2), texts(2, 0, 16, 4)
PROBE = 2 * OLD


def pretrained(model, loss, examples):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(15):
        loss(model, default_collate(examples)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@cache
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.3
    return pretrained(transformers.LlamaForCausalLM(config), text_loss, OLD)


def language_model(lora=False):
    torch.manual_seed(0)
    model = copy.deepcopy(llama())
    if lora:
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    return model


def text_loss(model, batch):
    return model(**batch).loss


def by_hand(model, new, old, loss, budget=None, probe=None, bf16=False):
    """A curriculum of 4 updates with a quarter of old loss, then clipping, and then the guard."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.5)

    def cast(model, batch):
        with torch.autocast("cpu", torch.bfloat16, bf16, cache_enabled=False):
            return loss(model, batch)

    if budget:
        guard = Guard(model, optimizer, probe, budget, replay=old, score="loss", loss=cast)
    for step in range(STEPS):
        optimizer.zero_grad()
        (0.25 * cast(model, default_collate(old))).backward()
        (0.75 * min(step / 4, 1) * cast(model, default_collate(new))).backward()
        clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        if budget:
            guard.step()
    assert not budget or guard.record()["steered"]
    return weights(model)


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def hugging_face(folder, model, data=NEW, **options):
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"save_strategy": "no", "max_steps": STEPS, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder,
        **defaults | options,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.5)
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))


def remedies(trainer, old, probe=None, budget=None):
    guard = {"probe": probe, "budget": budget, "score": "loss"} if budget else {}
    return add_remedies(trainer, [Curriculum(4)], replay=old, old_share=0.25, **guard)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps the first trainer's precision and processes in global state."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.mark.parametrize("budget", [None, 0.05])
@pytest.mark.parametrize("kind", ["plain", "checkpointed LoRA", "scaled"])
def test_hugging_face_gives_the_weights_of_a_plain_loop(tmp_path, kind, budget):
    model = language_model(lora="LoRA" in kind)
    wanted = by_hand(copy.deepcopy(model), NEW, OLD, text_loss, budget, PROBE)
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    trainer = hugging_face(tmp_path, model, gradient_checkpointing="LoRA" in kind, **options)
    if kind == "scaled":  # Accelerate makes a scaler only on a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer)
        optimizer = trainer.optimizer
    remedies(trainer, OLD, PROBE, budget)
    trainer.train()
    assert_close(weights(model), wanted, rtol=0, atol=1e-4)


def test_hugging_face_in_bfloat16_with_lpr(tmp_path):
    model, plain = language_model(), language_model()
    start = weights(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5, 0.5)
    mitigator = Mitigator(plain, [LPR(10)])
    mitigator.switch(default_collate(OLD))
    for _ in range(2):
        mitigator.backward([text_loss(plain, default_collate(x)) / 2 for x in (OLD, NEW)])
        clip_grad_norm_(plain.parameters(), CLIP)
        optimizer.step()
    trainer = hugging_face(tmp_path, model, bf16=True, max_steps=2)
    add_remedies(trainer, [LPR(10)], replay=OLD)
    trainer.train()
    error = (weights(model) - weights(plain)).norm() / (weights(plain) - start).norm()
    assert 1e-4 < error < 0.1


def test_hugging_face_resumes_and_says_what_the_guard_did(tmp_path, capsys):
    def train(checkpoint=None):
        trainer = hugging_face(tmp_path, language_model(), save_strategy="steps", save_steps=3)
        added = remedies(trainer, OLD, PROBE, 0.05)
        trainer.train(checkpoint)
        return weights(trainer.model), added.guard.record()["steered"]

    assert_close(train(), train(str(tmp_path / "checkpoint-3")))
    assert "Of 6 updates" in " ".join(capsys.readouterr().out.split())
    (tmp_path / "checkpoint-3" / "remedies.pt").unlink()
    with pytest.raises(InputError, match=r"remedies\.pt"):
        train(str(tmp_path / "checkpoint-3"))


def test_the_guard_leaves_what_trl_logs_alone(tmp_path):
    from integrations.test_trl import sft, table

    def logged(guarded):
        data = table(lambda text: {"input_ids": text})
        trainer = sft(tmp_path, data, logging_steps=1)
        if guarded:
            probe, replay = data.select([0, 1, 2]), data.select([3, 4])
            add_remedies(trainer, probe=probe, budget=100, score="loss", replay=replay)
        trainer.train()
        return trainer.state.log_history[:2], trainer.evaluate()["eval_mean_token_accuracy"]

    assert logged(guarded=True) == logged(guarded=False)


def test_trls_completion_mask_counts_on_the_probe(tmp_path):
    from integrations.test_trl import sft, table

    def baseline(example):
        trainer = sft(tmp_path, table(masked), max_steps=1, completion_only_loss=True)
        added = add_remedies(trainer, probe=table(example), budget=100, score="loss")
        trainer.train()
        return added.guard.baselines

    def masked(text):
        return {"input_ids": text, "completion_mask": [0] * 3 + [1] * (len(text) - 3)}

    assert baseline(masked) == baseline(lambda t: {"input_ids": t, "labels": [-100] * 3 + t[3:]})


def test_a_guards_own_loss_on_texts_is_the_models():
    reached = []
    for loss in (None, text_loss):
        model = language_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        guard = Guard(model, optimizer, PROBE, 0.05, replay=OLD, score="loss", loss=loss)
        for _ in range(STEPS):
            optimizer.zero_grad()
            text_loss(model, default_collate(NEW)).backward()
            optimizer.step()
            guard.step()
        reached.append(weights(model))
    assert guard.record()["steered"]
    assert_close(*reached, rtol=0, atol=1e-4)


def points(seed, count, shift):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return list(zip(inputs, (inputs[:, :3].argmax(1) + shift) % 3, strict=True))


OLD_POINTS, NEW_POINTS = points(0, 6, 0), points(2, 8, 1)
PROBE_POINTS = 2 * OLD_POINTS


def point_loss(model, batch):
    return cross_entropy(model.net(2 * batch[0]), batch[1])


class Module(lightning.LightningModule):
    """It has no `forward`, and scales its inputs in the step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        pretrained(self, point_loss, OLD_POINTS)
        self.factors = []  # Of the next losses.

    def training_step(self, batch, index):
        self.log("examples", float(len(batch[0])))
        return (self.factors.pop(0) if self.factors else 1) * point_loss(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, 0.5)


def fit(module, budget=None, batch_size=4, resume=None, **options):
    defaults = {"max_epochs": STEPS, "enable_checkpointing": False, "accumulate_grad_batches": 2}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"accelerator": "cpu", "gradient_clip_val": CLIP}
    trainer = lightning.Trainer(**quiet, **defaults | options)
    remedies(trainer, OLD_POINTS, PROBE_POINTS, budget)
    trainer.fit(module, DataLoader(NEW_POINTS, batch_size), ckpt_path=resume)
    return trainer


def points_by_hand(budget, bf16=False):
    return by_hand(Module(), NEW_POINTS, OLD_POINTS, point_loss, budget, PROBE_POINTS, bf16)


@pytest.mark.parametrize("budget", [None, 0.02])
def test_lightning_gives_the_weights_of_a_plain_loop_and_resumes(tmp_path, budget):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_epochs=3, save_top_k=-1)
    trainer = fit(Module(), budget, enable_checkpointing=True, callbacks=[saving])
    assert_close(weights(trainer.model), points_by_hand(budget))
    assert trainer.callback_metrics["examples"] == 4
    resumed = fit(Module(), budget, resume=tmp_path / "step=3.ckpt")
    assert_close(weights(resumed.model), weights(trainer.model))


def test_a_state_of_format_1_goes_on():
    """The sample was saved after 4 updates of `Curriculum(4)`, so its ramp is over."""
    sample = torch.load(SAMPLES / "remedies_state_1.pt", weights_only=True)
    reached = []
    for steps, state in [(4, sample), (0, {})]:
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True)
        add_remedies(trainer, [Curriculum(steps)], replay=OLD_POINTS)
        trainer.callbacks[0].load_state_dict(state)
        trainer.fit(Module(), DataLoader(NEW_POINTS, 8))
        reached.append(weights(trainer.model))
    assert_close(*reached)


def test_lightning_in_bfloat16():
    trainer = fit(Module(), batch_size=8, accumulate_grad_batches=1, precision="bf16-mixed")
    assert_close(weights(trainer.model), points_by_hand(None, bf16=True), rtol=0, atol=5e-3)


@pytest.mark.parametrize("overflows", [[1, math.inf], [1, 1, math.inf]], ids=["new", "replayed"])
def test_an_update_that_lightnings_scaler_skips_leaves_no_trace(overflows):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))
    precision.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
    module = Module()
    module.factors = overflows.copy()
    fit(module, plugins=precision, max_epochs=STEPS + 1)
    assert_close(weights(module), points_by_hand(None))


def test_two_processes_give_the_weights_of_a_plain_loop(tmp_path, in_two_processes):
    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(LOCAL_WORLD_SIZE="2")
        meeting = f"file://{tmp_path}/meet"
        torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=100), 2, rank)
        with pytest.raises(InputError, match="DistributedDataParallel"):
            Guard(Module(), None, PROBE_POINTS, 1)
        assert list(islice(ReplayMix(*NUMBERS), 10)) == stream[rank::2]

        strategy = FileDDP(tmp_path / "meet", cluster_environment=LightningEnvironment())
        trainer = fit(Module(), 0.02, batch_size=2, strategy=strategy, devices=2)
        assert_close(weights(trainer.model), of_points)

        model = language_model(lora=True)
        options = {"gradient_accumulation_steps": 1, "gradient_checkpointing": True}
        trainer = hugging_face(tmp_path, model, ddp_backend="gloo", **options)
        remedies(trainer, OLD, PROBE, 0.05)
        trainer.train()
        assert_close(weights(model), of_texts, rtol=0, atol=1e-4)

        trainer = hugging_face(tmp_path, language_model(), mix, ddp_backend="gloo", **options)
        trainer.train()
        assert_close(weights(trainer.model), of_mix, rtol=0, atol=1e-4)

    stream = list(islice(ReplayMix(*NUMBERS), 20))
    mix = ReplayMix(OLD, NEW, ramp=12)
    of_points = points_by_hand(0.02)
    of_texts = by_hand(language_model(lora=True), NEW, OLD, text_loss, 0.05, PROBE)
    of_mix = on_a_stream(mix)
    in_two_processes(work)


def on_a_stream(mix):
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.5)
    for batch in islice(DataLoader(mix, 4), STEPS):
        optimizer.zero_grad()
        text_loss(model, batch).backward()
        clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return weights(model)


NUMBERS = range(-7, 0), range(1, 12)  # The old examples are negative.


def test_the_mix_ramps_the_new_examples_in_and_goes_through_both_in_epochs():
    stream = list(islice(ReplayMix(*NUMBERS, old_share=0.2, ramp=8000), 12000))
    new_shares = (torch.tensor(stream).view(3, -1) > 0).double().mean(1)
    assert new_shares.tolist() == pytest.approx([0.2, 0.6, 0.8], abs=0.025)
    for numbers in NUMBERS:
        counts = [Counter(stream)[number] for number in numbers]
        assert max(counts) - min(counts) <= 1
    resumed = ReplayMix(*NUMBERS, old_share=0.2, ramp=8000, start=50)
    assert list(islice(resumed, 50)) == stream[50:100]


def test_a_loaders_workers_share_the_mix():
    mix = ReplayMix(*NUMBERS, ramp=10)
    assert list(islice(DataLoader(mix, None, num_workers=2), 20)) == list(islice(mix, 20))


def test_hugging_face_trains_on_the_mix_as_a_plain_loop_does(tmp_path):
    mix = ReplayMix(OLD, NEW, ramp=12)
    trainer = hugging_face(tmp_path, language_model(), mix)
    trainer.train()
    assert_close(weights(trainer.model), on_a_stream(mix), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "no remedy"),
        ({"budget": 1}, "both probe= and budget="),
        ({"mitigations": [Balanced()]}, "Pass them as replay="),
        ({"mitigations": [NGM()]}, "gradients alone"),
        ({"mitigations": [HeadWarmup()], "probe": PROBE, "budget": 1}, "do not stack"),
        ({"replay": PROBE, "probe": PROBE, "budget": 1}, "other examples"),
        ({"trainer": TensorDataset()}, "no Trainer"),
    ],
)
def test_what_cannot_work_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        add_remedies(**{"trainer": lightning.Trainer(accelerator="cpu", logger=False)} | given)


class Doubling(Module):
    def on_after_batch_transfer(self, batch, index):
        batch[0] = 2 * batch[0]
        return batch


def test_lightnings_transfer_hooks_are_applied_or_refused():
    def guarded(*mitigations, **options):
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True)
        given = {"probe": PROBE_POINTS, "budget": 1, "replay": OLD_POINTS}
        added = add_remedies(trainer, mitigations, **given | options)
        trainer.fit(Doubling(), DataLoader(NEW_POINTS, 8))
        return added.guard

    inputs, labels = default_collate(PROBE_POINTS)
    wanted = point_loss(Module(), (2 * inputs, labels)).item()
    assert guarded(score="loss").baselines == pytest.approx([wanted])
    assert guarded(forward=lambda module, x, task: module.net(4 * x)).baselines[0] > 50
    with pytest.raises(InputError, match="converts each batch"):
        guarded()
    with pytest.raises(InputError, match="converts batches"):
        guarded(LPR(), score="loss")


def test_what_has_not_run_is_refused(tmp_path):
    trainer = hugging_face(tmp_path, language_model())
    trainer.is_deepspeed_enabled = True
    with pytest.raises(InputError, match="DeepSpeed"):
        remedies(trainer, OLD)
    module = Module()
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    with pytest.raises(InputError, match="one finished gradient"):
        fit(module)
    with pytest.raises(InputError, match="WeightAveraging"):
        fit(Module(), 1, callbacks=[WeightAveraging()])
