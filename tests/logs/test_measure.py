import json
import os
import pickle
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import ROOT

import stability_gap
from stability_gap import measure
from stability_gap.logs.series import MAX_BYTES

SWITCHES = ("--switches", "40,80")
KEYS = ("ACC", "FORG", "min-ACC", "TBP", "GD", "DS", "RS", "WF-10", "never_recovered")


def made_up(seed=0):
    """Three tasks of 40 steps, in thousandths, so that values tie."""
    rng, steps = np.random.default_rng(seed), np.arange(121)
    dips = 60 * np.exp(-((steps % 40 - 6) ** 2) / 30) * (steps > 40)
    table = (np.round(950 - dips[:, None]) + rng.integers(-2, 3, (121, 3))) / 10
    table[:40, 1] = table[:80, 2] = np.nan
    return pd.DataFrame({"step": steps} | {f"task_{t + 1}": table[:, t] for t in range(3)})


WIDE = made_up()
LONG = WIDE.melt("step", var_name="task", value_name="accuracy").dropna()
ARRAY = WIDE.to_numpy()[:, 1:]
CLEAN = WIDE.to_csv(index=False)
EXPECTED = {key: stability_gap.gap_metrics(ARRAY, [40, 80])[key] for key in KEYS}


def same(result):
    return {key: result[key] for key in KEYS} == pytest.approx(EXPECTED, abs=1e-9)


def save(tmp_path, content, name="log.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def scaled(frame, factor=0.01):
    return frame.assign(**{c: frame[c] * factor for c in frame if c.startswith("task_")})


def test_uneven_evaluation_by_hand(tmp_path, measured):
    rows = "0,10,\n90,90,\n99,92,\n100,92,20\n103,80,30\n110,86,50\n150,93,70\n199,94,80\n200,95,81"
    result = measured(save(tmp_path, f"step,task_1,task_2\n{rows}\n"), "--switches", 100)
    # Baseline 92; the minimum of 80 comes after 3 steps, and 93 after 50, in the fourth row.
    assert [result[key] for key in ("GD", "TBP", "DS", "min-ACC")] == [12, 50, -4, 80]
    assert (result["ACC"], result["FORG"]) == (88, -3)


def test_a_log_without_the_last_steps_of_a_phase(tmp_path, measured):
    rows = "0,10,\n50,80,\n100,92,20\n130,82,50\n160,93,70\n200,95,81"
    result = measured(save(tmp_path, f"step,task_1,task_2\n{rows}\n"), "--switches", 100)
    assert (result["ACC"], result["FORG"]) == (88, -3)


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": WIDE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": WIDE.to_csv(index=False, decimal=","),
    "tabs in UTF-16": WIDE.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows title": ("Übersicht; 3 Läufe, Adam\r\n\r\n" + CLEAN).encode("cp1252"),
    "preamble": "sep=,\nsteps,120\n# seed 0\n" + CLEAN,
    "bars": WIDE.to_csv(index=False, sep="|"),
    "aligned": WIDE.to_string(index=False),
    "old Mac": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "index": WIDE.to_csv(),
    "upper case": CLEAN.upper().replace("TASK_", " Task "),
    "fractions": scaled(WIDE).to_csv(index=False),
    "float32 fractions": scaled(WIDE).astype("f4").astype("f8").to_csv(index=False),
    "tensors": WIDE.to_csv(index=False, float_format="tensor(%.1f, device='cuda:0')"),
    "numpy.savetxt": "# " + WIDE.to_csv(index=False, sep=" ", na_rep="nan"),
    "signs": WIDE.to_csv(index=False, float_format="%.1f %%", na_rep="NA"),
    "shuffled": WIDE.sample(frac=1, random_state=0).to_csv(index=False),
    "columns reversed": WIDE.iloc[:, ::-1].to_csv(index=False),
    "float steps": WIDE.astype(float).to_csv(index=False, float_format="%.3f"),
    "other columns": WIDE.assign(loss=0.3, lr=0.1, task=1, avg_acc=9, note="ok").to_csv(),
    "named tasks": CLEAN.replace("task_1,task_2,task_3", "mnist,svhn,usps"),
    "totals": CLEAN + "mean,93,94,95\n",
    "written twice": CLEAN + CLEAN,
    "long": LONG.to_csv(index=False),
    "long, shuffled": LONG.sample(frac=1, random_state=0).to_csv(sep=";", decimal=","),
    "long, numbered": LONG.assign(task=LONG.task.str[-1].astype(int) - 1, loss=2).to_csv(),
    "long, tagged": pd.concat([LONG, LONG[:9].assign(task="loss")]).to_csv(
        header=["Step", "Tag", "Value"], index=False
    ),
    "long, two splits": pd.concat(
        [LONG.assign(split="test"), LONG.assign(split="train", accuracy=99)]
    ).to_csv(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, measured, form):
    name = save(tmp_path, SAVED[form])
    assert same(measured(name, *SWITCHES))
    assert measured(name)["switches"] == [40, 80]


def test_a_log_that_evaluates_before_each_update_lacks_only_the_last_step(tmp_path, measured):
    result = measured(save(tmp_path, WIDE[:-1].to_csv(index=False)), "--variant", "thesis")
    expected = stability_gap.gap_metrics(ARRAY, [40, 80], variant="thesis")  # It ignores step 120.
    assert [result[key] for key in KEYS] == pytest.approx([expected[key] for key in KEYS])


@pytest.mark.parametrize("separator", [",", ".", " ", "'"])
def test_steps_with_thousands_separators(tmp_path, measured, separator):
    steps = [f"{50 * step:,}".replace(",", separator) for step in WIDE.step]
    result = measured(save(tmp_path, WIDE.assign(step=steps).to_csv(index=False, sep=";")))
    assert result["switches"] == [2000, 4000]


def test_a_workbook(tmp_path, measured):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as writer:
        pd.DataFrame({"about": ["my runs"]}).to_excel(writer, sheet_name="notes")
        scaled(WIDE).to_excel(writer, sheet_name="curves", startrow=2, startcol=1)
    book = openpyxl.load_workbook(tmp_path / "log.xlsx")
    book["curves"]["A1"] = "Results"
    for cell in book["curves"]["D"]:
        cell.number_format = "0%"
    book.save(tmp_path / "log.xlsx")
    assert same(measured("log.xlsx", *SWITCHES))


@pytest.mark.parametrize(
    "array",
    [ARRAY, ARRAY.T, (ARRAY / 100).astype("f4"), WIDE.to_numpy(), WIDE.to_records(index=False)],
)
def test_arrays(tmp_path, measured, array):
    np.save(tmp_path / "log.npy", array)
    assert same(measured("log.npy", *SWITCHES))


def write_events(folder, frame, style="plain"):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for step, *values in scaled(frame).itertuples(index=False):
            known = {f"task_{t}": v for t, v in enumerate(values, 1) if not np.isnan(v)}
            writer.add_scalar("train/loss", 0.5, step)
            if style == "grouped":
                writer.add_scalars("acc", known, step)
            for tag, value in known.items() if style != "grouped" else ():
                writer.add_scalar(f"acc/{tag}", value, step, new_style=style == "tensor")
        writer.add_text("notes", "text")


@pytest.mark.parametrize("style", ["plain", "tensor", "grouped"])
def test_tensorboard_events(tmp_path, measured, style):
    write_events(tmp_path / "events", WIDE, style)
    assert same(measured("events", *SWITCHES))
    if style != "grouped":
        assert same(measured(*(tmp_path / "events").iterdir()))


def test_a_restart_and_damage_in_event_files(tmp_path, measured, call):
    write_events(tmp_path / "events", pd.concat([WIDE[:50], made_up(1)[50:70]]))
    write_events(tmp_path / "later", WIDE[50:])
    last = next((tmp_path / "later").iterdir()).rename(tmp_path / "events/events.out.tfevents.9")
    assert "--repeats last" in call(measure.main, "events").err
    assert same(measured("events", "--repeats", "last"))
    content = last.read_bytes()
    last.write_bytes(content[:500] + b"?" + content[501:])
    assert "damaged" in call(measure.main, "events", "--repeats", "last").err


def test_tensorboards_csv_export_has_a_file_per_task(tmp_path, measured, call):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin

    write_events(tmp_path / "events", WIDE)
    events = plugin_event_multiplexer.EventMultiplexer({"run": str(tmp_path / "events")})
    events.Reload()
    plugin = ScalarsPlugin(
        TBContext(data_provider=data_provider.MultiplexerDataProvider(events, ""))
    )
    names = []
    for task in (3, 1, 2):
        text, _ = plugin.scalars_impl(RequestContext(), f"acc/task_{task}", "run", "", "csv")
        names.append(save(tmp_path, text, f"run-a-tag-acc_task_{task}.csv"))
        save(tmp_path, text, f"{'cba'[task - 1]}.csv")
    assert same(measured(*names))
    assert same(measured("a.csv", "b.csv", "c.csv"))
    save(tmp_path, (tmp_path / "c.csv").read_text(), "d.csv")
    assert "--files" in call(measure.main, "c.csv", "d.csv", *SWITCHES).err
    assert len(measured("c.csv", "d.csv", *SWITCHES, "--files", "runs", "--partial")) == 2


def test_lightnings_logger_keeps_the_steps_of_a_users_own_loop(tmp_path, measured):
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    for step, *values in scaled(WIDE).itertuples(index=False):
        logger.log_metrics({"epoch": step // 40, "train_loss": 0.4, "train_acc": 0.9}, step)
        for task, value in enumerate(values):
            if not np.isnan(value):
                tail = f"/dataloader_idx_{task}"
                logger.log_metrics({f"val_acc{tail}": value, f"val_loss{tail}": 0.2}, step)
    logger.finalize("success")
    assert same(measured(os.path.join(logger.log_dir, "metrics.csv"), *SWITCHES))


def test_weights_and_biases_exports(tmp_path, measured):
    columns = {"Step": WIDE.step}
    for run, frame in (("calm - sun-1", WIDE), ("odd-sky-2", made_up(1))):
        for metric in ("_step", "task_2", "task_1", "task_3"):
            for ending in ("", "__MIN", "__MAX"):
                columns[f"{run} - {metric}{ending}"] = frame[metric.lstrip("_")]
    first, second = measured(save(tmp_path, pd.DataFrame(columns).to_csv(index=False, quoting=1)))
    assert same(first) and not same(second)
    assert "calm - sun-1" in first["run"]
    history = WIDE.rename(columns={"step": "_step"}).assign(_runtime=1.5, _timestamp=1.7e9)
    assert same(measured(save(tmp_path, history.to_csv())))


BOTH = pd.concat([WIDE, WIDE.iloc[:, 1:].add_prefix("val_acc_")], axis=1).rename(
    columns=lambda name: f"test_acc_{name}" if name.startswith("task") else name
)
RESTARTED = pd.concat([WIDE[:50], made_up(1)[50:60], WIDE[50:]])
SETTLED = [
    (RESTARTED, SWITCHES, ("--repeats", "last")),
    (WIDE.fillna(10), (), SWITCHES),
    (BOTH, SWITCHES, ("--columns", "test*")),
    (WIDE.drop(columns="step"), SWITCHES, ("--every", "1")),
    (WIDE.rename(columns={"step": "clock"}), SWITCHES, ("--step-column", "clock")),
    (WIDE.assign(task_2=WIDE.task_2 / 100), SWITCHES, ("--unit", "per-task")),
]


@pytest.mark.parametrize(("frame", "given", "flag"), SETTLED)
def test_what_is_ambiguous_names_the_flag_that_settles_it(
    tmp_path, call, measured, frame, given, flag
):
    name = save(tmp_path, frame.to_csv(index=False))
    done = call(measure.main, name, *given)
    assert (done.status, done.out) == (2, "")
    assert flag[0] in done.err and name in done.err
    assert same(measured(name, *given, *flag))


def test_switches_are_inferred_by_the_logs_habit(tmp_path, measured, call):
    after = WIDE[1:].copy()
    after.loc[40, "task_2"] = after.loc[80, "task_3"] = np.nan
    assert measured(save(tmp_path, after.to_csv()))["switches"] == [40, 80]
    shifted = save(tmp_path, after.assign(step=after.step - 1).to_csv())
    assert measured(shifted, "--offset", 1)["TBP"] == EXPECTED["TBP"]
    assert "may be at 42,84" in call(measure.main, save(tmp_path, WIDE[::7].to_csv())).err


def test_a_log_of_the_first_task_alone(tmp_path, measured):
    result = measured(save(tmp_path, WIDE[["step", "task_1"]].to_csv()), *SWITCHES, "--partial")
    depths = [w["GD"] for w in stability_gap.window_metrics(ARRAY, [40, 80]) if w["task"] == 1]
    assert (result["GD"], result["ACC"]) == (pytest.approx(np.mean(depths)), None)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no numbers"),
        (CLEAN.replace("\n7,", "\nseven,"), "line 9"),
        (CLEAN.replace("\n7,", "\n7.5,"), "line 9"),
        (CLEAN + "121,high,1,1\n", "'high' in line 123"),
        (CLEAN + "121,140,90,90\n", "140 at step 121"),
        (CLEAN + "121,9", "cut off"),
        (CLEAN + "step,task_3,task_2,task_1\n121,91,92,93\n", "line 123 has a header with other"),
        (CLEAN.replace(".", ","), "decimal commas"),
        (CLEAN.replace("task_3", "task_4"), "not numbered"),
        (CLEAN.replace("task_3", "task_2"), "one name"),
        (WIDE.iloc[:, :3].to_csv(), "2 curves"),
        (WIDE[:80].fillna(50).to_csv(), "ends at step 79"),
        (pickle.dumps(Trap()), "pickle"),
        (b"PK\x03\x04 cut", "workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "neither text"),
    ],
)
def test_bad_files(tmp_path, call, content, cause):
    done = call(measure.main, save(tmp_path, content), *SWITCHES)
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
    assert os.listdir(tmp_path) == ["log.csv"]


def test_arrays_of_objects_are_never_unpickled(tmp_path, call):
    np.save(tmp_path / "log.npy", np.array([Trap()]), allow_pickle=True)
    assert "never unpickled" in call(measure.main, "log.npy").err
    assert not (tmp_path / "unpickled").exists()


def test_the_size_limit(tmp_path, call):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(100 * MAX_BYTES)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("sheet.xml", bytes(MAX_BYTES + 1))
    for name in ("big.csv", "big.xlsx"):
        assert "limit of 100,000,000 bytes" in call(measure.main, name).err


def test_stored_logs_reach_the_aggregator(tmp_path, call):
    names = [save(tmp_path, made_up(s).to_csv(), f"mine_seed{s + 3}.csv") for s in (0, 1)]
    for _ in range(2):
        done = call(measure.main, *names, "--store", "runs", "--samples", 1000)
        assert done.status == 0 and "noise floor" in done.out
    assert (tmp_path / "1_mine_seed3.gap.png").read_bytes().startswith(b"\x89PNG")
    runs = stability_gap.load_runs("runs")
    assert runs[["name", "seed"]].values.tolist() == [["mine", 3], ["mine", 4]]
    assert same(runs.iloc[0]) and runs["GD_floor"][0] > 0.2
    clash = call(measure.main, names[0], "--store", "runs", "--samples", 1000, "--seed", 4)
    assert clash.status == 2 and "other curves" in clash.err
    assert stability_gap.load_runs("runs").equals(runs)


def test_a_long_file_of_seeds_is_several_runs(tmp_path, measured):
    frames = [made_up(s).melt("step", var_name="task").assign(seed=s) for s in (0, 1)]
    first, second = measured(save(tmp_path, pd.concat(frames).to_csv()))
    assert same(first) and not same(second)


def test_our_own_curves_give_their_stored_metrics(measured):
    folder = next((ROOT / "multirun_outputs" / "benchmark").glob("adam*seed0*"))
    stored = json.loads((folder / "run.json").read_text())["metrics"]
    for variant, metrics in stored.items():
        result = measured(folder / "curves.csv", "--variant", variant)
        assert {key: result[key] for key in metrics} == pytest.approx(metrics, abs=1e-9)
