"""The callback inside Hugging Face's real `Trainer`."""

import copy
import json
import math
import os
from datetime import timedelta

import numpy as np
import pytest
import torch
import transformers as hf
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from integrations import test_trl
from integrations.stored import OLD_SETTINGS, curves_of, old_saved
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.distributed import DistributedConfig

import stability_gap
from stability_gap import InputError, RunWarning
from stability_gap.integrations.remedies import add_remedies
from stability_gap.integrations.transformers import GapCallback
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
STEPS = 9


def tokenizer():
    words = ["<pad>", "<mask>", *map(str, range(2, 30))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", mask_token="<mask>"
    )


def texts(count, low, seed):
    rng = np.random.default_rng(seed)
    rows = (rng.integers(low, low + 14, rng.integers(3, 9)).tolist() for _ in range(count))
    return [{"input_ids": row, "source": "made up"} for row in rows]


TESTS = {"old": texts(7, 2, seed=1), "new": texts(5, 16, seed=2)}


def tiny_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def make_trainer(folder, *callbacks, model=None, collator=None, kind=hf.Trainer, **arguments):
    """With dropout, shuffling, and epochs of 7 batches, which accumulation by 2 does not divide."""
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "seed": 3,
    }
    return kind(
        model or tiny_model(),
        hf.TrainingArguments(str(folder), **defaults | arguments),
        collator or hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=texts(14, 16, seed=0),
        eval_dataset=TESTS["old"],
        callbacks=list(callbacks),
    )


def gap(folder, tests=TESTS, **options):
    return GapCallback(tests, **{"output_dir": folder / "runs", "score": "loss", **options})


def train_with(trainer, folder, *args, resume=None, **options):
    """Train with a callback that knows its trainer."""
    trainer.add_callback(callback := gap(folder, *args, trainer=trainer, **options))
    trainer.train(resume)
    return callback


def weights(trainer):
    return [parameter.tolist() for parameter in trainer.model.parameters()]


class Copies(hf.TrainerCallback):
    """Keep each step's weights, and compute losses from them by the model's own code."""

    def on_train_begin(self, args, state, control, model, **given):
        self.states = [copy.deepcopy(model.state_dict())]

    def on_step_end(self, args, state, control, model, **given):
        self.states.append(copy.deepcopy(model.state_dict()))

    def losses(self, name):
        model, found = tiny_model().eval(), []
        rows = [torch.tensor([text["input_ids"]]) for text in TESTS[name]]
        for state in self.states:
            model.load_state_dict(state)
            losses = [model(row, labels=row).loss.item() for row in rows]
            found.append(np.average(losses, weights=[row.numel() - 1 for row in rows]))
        return np.array(found)


class Crash(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **given):
        if state.global_step == 7:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 1e-2)])
def test_each_update_is_recorded_and_training_is_unchanged(tmp_path, bf16, tolerance):
    callback, copies = gap(tmp_path), Copies()
    trainers = (
        make_trainer(tmp_path, callback, bf16=bf16),
        make_trainer(tmp_path, copies, bf16=bf16),
    )
    for trainer in trainers:
        torch.manual_seed(5)
        trainer.train()
    assert weights(trainers[0]) == weights(trainers[1])
    run = store.read_run(callback.folder)
    assert (run.curves.bounds, run.config["seed"]) == ((0, 0, STEPS), 3)
    expected = np.column_stack([copies.losses("old"), copies.losses("new")])
    np.testing.assert_allclose(run.curves.values, expected, rtol=tolerance)
    assert run.record["metrics"]["equations"]["depth"] > 0.3


def test_a_collator_that_masks_at_random_masks_the_training_data_as_before(tmp_path):
    found = []
    for callbacks in ([gap(tmp_path, [TESTS["old"]])], []):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=30, intermediate_size=8, **sizes))
        collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.8, seed=1)
        trainer = make_trainer(tmp_path, *callbacks, model=model, collator=collator)
        trainer.train()
        found.append(weights(trainer))
    assert found[0] == found[1]


@pytest.mark.parametrize(("step", "restore"), [(2, False), (4, False), (6, True)])
def test_a_resumed_training_has_the_unbroken_ones_curves(tmp_path, step, restore):
    options = {"switches": [4], "every": 5}
    make_trainer(tmp_path, whole := gap(tmp_path / "whole", **options)).train()
    saving = {"save_strategy": "steps", "save_steps": 2}
    crashed = make_trainer(tmp_path, gap(tmp_path, **options), Crash(), **saving)
    with pytest.raises(KeyboardInterrupt):
        crashed.train()
    resumed = gap(tmp_path, **options)
    trainer = make_trainer(tmp_path, resumed, restore_callback_states_from_checkpoint=restore)
    trainer.train(str(tmp_path / f"checkpoint-{step}"))
    assert curves_of(resumed).steps.tolist() == [0, 3, 4, 5, 8, 9]
    np.testing.assert_array_equal(curves_of(resumed).values, curves_of(whole).values)


def test_a_checkpoint_without_curves_is_a_pretrained_model(tmp_path):
    make_trainer(tmp_path, copies := Copies(), save_strategy="steps", save_steps=4).train()
    make_trainer(tmp_path, callback := gap(tmp_path)).train(str(tmp_path / "checkpoint-4"))
    assert curves_of(callback).bounds == (0, 0, STEPS - 4)
    np.testing.assert_allclose(curves_of(callback).values[:, 0], copies.losses("old")[4:], 1e-5)
    with pytest.raises(InputError, match="after the switch at step 2"):
        make_trainer(tmp_path, gap(tmp_path, switches=[2])).train(str(tmp_path / "checkpoint-4"))


def test_two_callbacks_keep_their_curves_apart(tmp_path):
    def both(folder):
        return [gap(folder, TESTS[name], name=name) for name in TESTS]

    copies, whole, resumed = Copies(), both(tmp_path / "whole"), both(tmp_path / "resumed")
    make_trainer(tmp_path, copies, *whole, save_strategy="steps", save_steps=6).train()
    make_trainer(tmp_path, *resumed).train(str(tmp_path / "checkpoint-6"))
    for name, callback in zip([*TESTS, *TESTS], whole + resumed, strict=True):
        np.testing.assert_allclose(curves_of(callback).values[:, 0], copies.losses(name), 1e-5)
    with pytest.raises(InputError, match="Give each a name"):
        make_trainer(tmp_path, *(gap(tmp_path, data) for data in TESTS.values())).train()
    with pytest.warns(RunWarning, match="baseline is at this checkpoint"):
        renamed = gap(tmp_path / "renamed", TESTS["old"])
        make_trainer(tmp_path, renamed).train(str(tmp_path / "checkpoint-6"))
    with pytest.warns(RunWarning, match="will be replaced"):
        make_trainer(tmp_path, *both(tmp_path / "whole")).train(str(tmp_path / "checkpoint-6"))


ROWS = {"input_ids": torch.arange(2, 14).view(3, 4)}


@pytest.mark.parametrize(
    ("tests", "sizes"),
    [(ROWS, [3, None]), (tuple(TESTS.values()), [7, 5]), ({"old": [ROWS] * 3}, [9, None])],
)
def test_one_test_set_is_told_from_several(tmp_path, tests, sizes):
    make_trainer(tmp_path, callback := gap(tmp_path, tests), max_steps=1).train()
    assert store.read_run(callback.folder).record["test_sizes"] == sizes
    with pytest.raises(InputError, match="3 tasks, or the batches of one"):
        gap(tmp_path, [ROWS] * 3)


def test_each_call_of_a_trainer_may_be_a_task(tmp_path):
    callback, model = gap(tmp_path, switches="each_fit"), tiny_model()
    for steps in (3, 4):
        make_trainer(tmp_path, callback, model=model, max_steps=steps).train()
    assert curves_of(callback).bounds == (0, 3, 7)


def test_the_last_value_is_not_that_of_the_best_checkpoint(tmp_path):
    callback, copies = gap(tmp_path, every=100), Copies()
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    stopping = hf.EarlyStoppingCallback(early_stopping_patience=2)
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    make_trainer(tmp_path, callback, copies, stopping, **best).train()
    curves = curves_of(callback)
    assert curves.steps[-1] == 6
    np.testing.assert_allclose(curves.values[:, 0], copies.losses("old")[curves.steps], 1e-5)


def test_the_curves_reach_the_trainers_loggers_beside_its_own_logs(tmp_path):
    trainer = make_trainer(tmp_path, report_to="tensorboard", logging_steps=1)
    trainer.add_callback(callback := gap(tmp_path, log=trainer))
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("train/gap/loss/old")]
    np.testing.assert_allclose(logged, np.column_stack(curves_of(callback).task(0)), 1e-6)
    assert len(events.Scalars("train/loss")) == STEPS


class Events(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_evaluate(self, *args, **given):
        self.seen.append("evaluate")

    def on_prediction_step(self, *args, **given):
        self.seen.append("predict")

    def on_log(self, *args, logs, **given):
        self.seen.append(logs.get("loss"))


@pytest.mark.parametrize("changes", [{"label_smoothing_factor": 0.3}, {"bf16": True}])
def test_the_check_against_the_trainer_passes_and_leaves_no_trace(tmp_path, changes):
    events, copies = (Events(), Events()), Copies()
    plain = make_trainer(tmp_path, events[0], copies, logging_steps=2, **changes)
    plain.train()
    trainer = make_trainer(tmp_path, events[1], logging_steps=2, **changes)
    callback = train_with(trainer, tmp_path)
    assert (weights(trainer), events[1].seen) == (weights(plain), events[0].seen)
    tolerance = 1e-2 if "bf16" in changes else 1e-5
    np.testing.assert_allclose(curves_of(callback).values[:, 0], copies.losses("old"), tolerance)


class Doubling(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        return (2 * loss, outputs) if return_outputs else 2 * loss


class Reversing(hf.Trainer):
    def _prepare_inputs(self, inputs):
        return {**inputs, "input_ids": inputs["input_ids"].flip(1)}


def test_a_trainer_that_evaluates_otherwise_is_refused_with_the_choices(tmp_path):
    trainer = make_trainer(tmp_path, kind=Reversing)
    with pytest.raises(InputError, match="other outputs from the model"):
        train_with(trainer, tmp_path, score="accuracy")
    trainer = make_trainer(tmp_path, kind=Doubling)
    with pytest.raises(InputError, match="own_loss=True for the trainer's"):
        train_with(trainer, tmp_path)
    assert trainer.state.global_step == 0
    assert not (tmp_path / "runs").exists()

    trainer = make_trainer(tmp_path, copies := Copies(), kind=Doubling, max_steps=2)
    own = gap(tmp_path, name="own", trainer=trainer, own_loss=True)
    trainer.add_callback(own)
    trainer.add_callback(gap(tmp_path, score="accuracy", trainer=trainer))
    plain = train_with(trainer, tmp_path, own_loss=False)
    np.testing.assert_allclose(curves_of(plain).values[:, 0], copies.losses("old"), 1e-5)
    assert curves_of(own).values[-1, 0] == pytest.approx(trainer.evaluate()["eval_loss"])


def test_without_trainer_a_difference_is_a_warning(tmp_path):
    callback, copies = gap(tmp_path), Copies()
    with pytest.raises(InputError, match="Add the callback to the trainer"):
        callback.summary()
    with pytest.warns(RunWarning, match="own_loss=True for the trainer's"):
        make_trainer(tmp_path, callback, copies, kind=Doubling, max_steps=1).train()
    np.testing.assert_allclose(curves_of(callback).values[:, 0], copies.losses("old"), 1e-5)


def test_the_callback_never_takes_another_trainer_for_its_own(tmp_path):
    """A trainer's callback starts a second trainer, and then a loop that only imitates one."""
    inner = make_trainer(tmp_path, callback := gap(tmp_path, log=True), max_steps=1)

    class Nesting(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            inner.train()
            gap(tmp_path, name="other").on_train_begin(args, hf.TrainerState(), control, **given)

    outer = make_trainer(tmp_path, Nesting())
    with pytest.raises(InputError, match="only within the train"):
        outer.train()
    assert inner.state.log_history[0]["gap/loss/old"] == curves_of(callback).values[0, 0]
    assert not outer.state.log_history


def test_a_trainer_that_loads_its_own_test_data_is_refused(tmp_path):
    class Fixed(hf.Trainer):
        def get_eval_dataloader(self, dataset=None):
            return super().get_eval_dataloader()

    with pytest.raises(InputError, match="loads other data than it is given"):
        make_trainer(tmp_path, gap(tmp_path), kind=Fixed).train()


def test_a_schedule_free_optimizer_is_evaluated_as_the_trainer_evaluates_it(tmp_path):
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 5}
    plain = make_trainer(tmp_path, **options)
    plain.train()
    trainer = make_trainer(tmp_path, **options)
    callback = train_with(trainer, tmp_path)
    assert weights(trainer) == weights(plain)
    copies = Copies()
    copies.states = [copy.deepcopy(trainer.model.state_dict())]
    trainer.evaluate()  # It leaves the averaged weights in the model.
    copies.states.append(trainer.model.state_dict())
    in_training, averaged = copies.losses("old")
    assert curves_of(callback).values[-1, 0] == pytest.approx(averaged) != in_training


def test_an_update_that_the_scaler_skips_is_no_step(tmp_path):
    class Overflow(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **given):
            if state.global_step in (1, 6):
                model.lm_head.weight.grad[0, 0] = math.inf

    def make(*callbacks, **options):
        trainer = make_trainer(tmp_path, Overflow(), *callbacks, max_grad_norm=0, **options)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # As fp16 has it on a GPU.
        return trainer

    copies, saving = Copies(), {"save_strategy": "steps", "save_steps": 6}
    whole = train_with(make(copies, **saving), tmp_path, switches=[4])
    assert curves_of(whole).bounds == (0, 3, 7)
    expected = np.delete(copies.losses("old"), [2, 7])
    np.testing.assert_allclose(curves_of(whole).values[:, 0], expected, 1e-5)
    checkpoint = str(tmp_path / "checkpoint-6")
    resumed = train_with(make(), tmp_path / "resumed", switches=[4], resume=checkpoint)
    np.testing.assert_array_equal(curves_of(resumed).values, curves_of(whole).values)


def test_the_trainers_settings_tell_runs_apart_and_seeds_and_paths_do_not(tmp_path):
    for lr, seed in [(1e-4, 0), (1e-4, 1), (1e-2, 0), (1e-2, 1)]:
        other = {"seed": seed, "data_seed": seed, "run_name": str(seed), "logging_steps": seed + 1}
        trainer = make_trainer(tmp_path / str(seed), learning_rate=lr, max_steps=2, **other)
        train_with(trainer, tmp_path, samples=4)
    table = stability_gap.load_summary(tmp_path / "runs")
    assert table[["trainer.learning_rate", "n"]].values.tolist() == [[1e-4, 2], [1e-2, 2]]


def test_a_later_fit_with_other_settings_is_another_run(tmp_path):
    for lr in (1e-4, 1e-2):
        callback, model = gap(tmp_path, switches="each_fit"), tiny_model()
        make_trainer(tmp_path, callback, model=model, max_steps=2).train()
        make_trainer(tmp_path, callback, model=model, max_steps=1, learning_rate=lr).train()
        run = store.read_run(callback.folder)
        assert run.config["trainer"]["from_step_2"] == {"learning_rate": lr}
        assert np.isfinite(run.curves.values[:, 0]).tolist() == [True] * 4
    assert len(store.find_runs([tmp_path])) == 2


SECRET = "hf_" + "a1b2" * 6


def test_no_secret_reaches_a_run_a_checkpoint_or_a_log(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1, save_strategy="steps", hub_token=SECRET)
    tests = {f"https://me:{SECRET}@host/old": TESTS["old"]}
    train_with(trainer, tmp_path, tests, settings={"hf_token": SECRET}, log=True)
    texts = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert sum("@host/old" in text for text in texts) == 2  # run.json and trainer_state.json.
    assert not any(SECRET in text for text in texts)


def test_a_recording_of_state_format_1_goes_on_under_its_name(tmp_path):
    """The sample is what the code of that format put into this training's checkpoint."""
    options = {"switches": [4], "every": 2, "samples": 5, "settings": OLD_SETTINGS}
    saving = {"save_strategy": "steps", "save_steps": 6}
    whole = train_with(make_trainer(tmp_path, **saving), tmp_path / "whole", **options)
    path = tmp_path / "checkpoint-6" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["stability_gap"] = saved = old_saved("transformers")
    path.write_text(json.dumps(state))
    resumed = train_with(make_trainer(tmp_path), tmp_path, resume=str(path.parent), **options)
    assert [resumed.folder.name] == list(saved)
    assert curves_of(resumed).names == ("old", "new")
    np.testing.assert_allclose(curves_of(resumed).values, curves_of(whole).values, 1e-4)
    with pytest.warns(RunWarning, match="will be replaced"):
        train_with(make_trainer(tmp_path), tmp_path, resume=str(path.parent), **options)


def test_scores_from_a_function_are_named_tasks_in_the_past(tmp_path):
    def generated(model):
        text = model.generate(torch.tensor([[5]]), max_new_tokens=6, do_sample=True)
        return {"sampled": text.float().mean(), "size": model.lm_head.weight.norm()}

    score = stability_gap.Score("value", higher_is_better=True)
    (plain := make_trainer(tmp_path, copies := Copies())).train()
    trainer = make_trainer(tmp_path)
    curves = curves_of(train_with(trainer, tmp_path, None, evaluate=generated, score=score))
    assert weights(trainer) == weights(plain)
    assert (curves.names, curves.bounds) == (("sampled", "size", None), (0, 0, 0, STEPS))
    sizes = [state["lm_head.weight"].norm() for state in copies.states]
    np.testing.assert_allclose(curves.values[:, 1], sizes, 1e-6)


@pytest.mark.parametrize("switches", [[2], "each_fit"])
def test_a_breach_stops_the_trainer_and_the_last_weights_within_the_budget_are_at_hand(
    tmp_path, switches
):
    copies = Copies()
    callback = gap(tmp_path, switches=switches, budget={"old": 0.25}, on_breach="stop")
    model = tiny_model()
    if switches == "each_fit":
        make_trainer(tmp_path, callback, model=model, max_steps=2, learning_rate=0.0).train()
    trainer = make_trainer(tmp_path, callback, copies, model=model)
    with pytest.warns(RunWarning, match="old breaks its budget of 0.25 nats.* training stops"):
        trainer.train()
    losses = copies.losses("old")
    start = 0 if switches == "each_fit" else 2
    drops = losses[start + 1 :] - losses[: start + 1].mean()
    assert drops[-1] > 0.25 >= max(drops[:-1], default=0)
    run = store.read_run(callback.folder)
    assert run.curves.bounds == (0, 2, 2 + len(drops))
    assert run.record["breaches"][0]["drop"] == pytest.approx(drops[-1], rel=1e-4)
    callback.budget.restore()
    torch.testing.assert_close(model.state_dict(), copies.states[-2], rtol=0, atol=0)
    with pytest.raises(InputError, match="A breach of its budget has stopped it"):
        make_trainer(tmp_path, callback, model=model).train()


def test_a_guard_that_is_added_later_acts_before_the_budget_is_checked(tmp_path):
    """The probe is the test set, so the curve must keep the guard's budget."""
    callback = gap(tmp_path, switches="each_fit", budget=0.0501, on_breach="stop")
    model = tiny_model()
    make_trainer(tmp_path, callback, model=model, max_steps=1, learning_rate=0.0).train()
    trainer = make_trainer(tmp_path, callback, model=model, max_steps=4)
    added = add_remedies(trainer, probe=TESTS["old"], budget=0.05, score="loss")
    trainer.train()
    run = store.read_run(callback.folder)
    assert (run.curves.bounds, callback.budget.breaches) == ((0, 1, 5), [])
    assert added.guard.record()["kept"] < 1
    assert run.config["trainer"]["from_step_1"]["remedies"]["guard"]["budget"] == 0.05


def broken_model():
    model = tiny_model()
    model.transformer.wpe.weight.data[0] = math.nan
    return model


@pytest.mark.parametrize(
    ("options", "make_model", "cause"),
    [
        ({}, broken_model, "nan at its first evaluation"),
        ({"tests": [TESTS["old"], []], "switches": [5]}, tiny_model, "empty"),
        ({"tests": [TESTS["old"], [{"input_ids": [2]}]], "switches": [5]}, tiny_model, "empty"),
        ({"tests": [TESTS["old"], iter([1])], "switches": [5]}, tiny_model, "test batch must"),
        ({"budget": {"new": 1}}, tiny_model, "'new', which is no old task"),
        ({"tests": TESTS["old"], "switches": "each_fit", "budget": 1}, tiny_model, "only one task"),
        ({"switches": [STEPS]}, tiny_model, "would never come"),
    ],
)
def test_bad_input_is_named_before_the_first_update(tmp_path, options, make_model, cause):
    trainer = make_trainer(tmp_path, gap(tmp_path, **options), model=make_model())
    with pytest.raises(InputError, match=cause):
        trainer.train()
    assert trainer.state.global_step == 0


def join_processes(folder, rank):
    """Meet through a file, since PyTorch's TCP store listens on every interface."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    AcceleratorState._reset_state(reset_partial_state=True)
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=100), 2, rank)


def test_two_processes_share_one_run_and_resume_it(tmp_path, in_two_processes):
    def work(rank):
        join_processes(tmp_path, rank)
        options = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 6}
        plain = make_trainer(tmp_path / "plain", copies := Copies(), **options)
        plain.train()
        losses = copies.losses("old")
        for name, checkpoint in [("whole", None), ("resumed", str(tmp_path / "checkpoint-6"))]:
            trainer = make_trainer(tmp_path, **options)
            callback = train_with(
                trainer, tmp_path / name, switches=[4], log=True, resume=checkpoint
            )
            assert weights(trainer) == weights(plain)
            assert callback.summary().startswith("Verdict")
            np.testing.assert_allclose(curves_of(callback).values[:, 0], losses, 1e-5)

        trainer = make_trainer(tmp_path, ddp_backend="gloo")
        train_with(trainer, tmp_path / "stopped", budget=0.25, on_breach=lambda breach: rank == 1)
        assert trainer.state.global_step == np.argmax(losses > losses[0] + 0.25) > 0

        trainer = test_trl.dpo(tmp_path / "dpo", ddp_backend="gloo")
        callback = test_trl.record(trainer, test_trl.table(test_trl.pair))
        assert curves_of(callback).values[-1, 0] == test_trl.dpo_loss(trainer.model)

        for name, train in [("loaded", sharded_at_loading), ("prepared", sharded_by_accelerate)]:
            plain, trainer = train(tmp_path / name), train(tmp_path / name)
            plain.train()
            callback = train_with(trainer, tmp_path / name, {"old": TRL_TEXTS})
            whole = whole_weights(trainer.model)
            torch.testing.assert_close(whole, whole_weights(plain.model), rtol=0, atol=0)
            (trained := test_trl.llama()).load_state_dict(whole)
            expected = [test_trl.loss(test_trl.llama()), test_trl.loss(trained)]
            assert test_trl.first_and_last(callback) == expected

    test_trl.llama().save_pretrained(tmp_path / "llama")
    in_two_processes(work)


TRL_TEXTS = [{"input_ids": text} for text in test_trl.TEXTS]


def whole_weights(model):
    return {name: shard.full_tensor() for name, shard in model.state_dict().items()}


def llama_trainer(folder, model, **changes):
    collator = hf.DataCollatorForLanguageModeling(test_trl.tokenizer(), mlm=False)
    args = test_trl.arguments(folder, hf.TrainingArguments, ddp_backend="gloo", **changes)
    return hf.Trainer(model, args, collator, TRL_TEXTS)


def sharded_at_loading(folder):
    sharding = DistributedConfig(fsdp_size=2)
    model = hf.LlamaForCausalLM.from_pretrained(
        folder.parent / "llama", distributed_config=sharding
    )
    return llama_trainer(folder, model)


def sharded_by_accelerate(folder):
    """Accelerate turns FSDP on only for GPUs, so its state is set as it would be there."""
    trainer = llama_trainer(folder, test_trl.llama())
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    PartialState().distributed_type = DistributedType.FSDP
    AcceleratorState().fsdp_plugin = plugin
    trainer.is_fsdp_enabled = True
    return trainer


def test_deepspeed_is_refused(tmp_path):
    trainer = make_trainer(tmp_path, gap(tmp_path))
    trainer.args.deepspeed = {"zero_optimization": {"stage": 2}}
    with pytest.raises(InputError, match="not DeepSpeed"):
        trainer.train()
