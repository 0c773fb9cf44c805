"""From a folder of images, and from two text files, to a verdict, on tiny real architectures."""

import shutil

import pytest
import tiny_models
import torch
from helpers import config, killed_at
from PIL import Image

from stability_gap import train
from stability_gap.config.composer import Composer
from stability_gap.errors import InputError, RunWarning
from stability_gap.metrics.scores import LOSS
from stability_gap.runs import store
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState

SHORT = ("scenario=domains", "scenario.batch_size=4", "scenario.steps_per_task=3", "threads=1")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    for name in ("timm_resnet", "hf_vit", "hf_backbone"):
        getattr(tiny_models, name)(root / name)
    tiny_models.gpt2(root / "gpt2", dropout=0.1)
    tiny_models.text_files(root, lines=60)
    shutil.copytree(tiny_models.image_domains(root / "pictures" / "train"), root / "pictures/test")
    return root


def on_images(root, model):
    kind = "timm" if model.startswith("timm") else "hf"
    data = "data=folder", f"data.path={root / 'pictures'}"
    return f"model={kind}", f"model.id={root / model}", *data, *SHORT


def on_text(root):
    files = f"data.files=[{root / 'en.txt'},{root / 'de.txt'}]"
    return "model=hf", f"model.id={root / 'gpt2'}", "data=text", files, *SHORT


def stored(job):
    return job.run(job.prepare())


def test_a_folder_gives_a_verdict_and_first_the_accuracy_of_the_librarys_pipeline(
    call, root, tmp_path
):
    from transformers import pipeline

    done = call(train.main, *on_images(root, "hf_vit"), "scenario.steps_per_task=[0,3]")
    assert (done.status, "Verdict" in done.out) == (0, True), done.err
    assert "min here" in done.out and "One test example is 3.3 points" in done.out
    assert "The head is new" not in done.out
    curves = store.read_run(*store.find_runs([tmp_path])).curves
    classify = pipeline("image-classification", str(root / "hf_vit"), top_k=1, device="cpu")
    for domain, accuracy in zip(curves.names, curves.values[0], strict=True):
        files = sorted((root / "pictures" / "test" / domain).glob("*/*.png"))
        answers = [best["label"] for (best,) in classify(list(map(Image.open, files)))]
        right = [f"LABEL_{tiny_models.CLASSES.index(file.parent.name)}" for file in files]
        assert accuracy == pytest.approx(100 * sum(map(str.__eq__, answers, right)) / len(files))


def test_two_text_files_give_a_verdict_on_the_models_own_loss(call, root, tmp_path):
    from transformers import AutoModelForCausalLM

    done = call(train.main, *on_text(root), "eval.samples=all", "save_weights=true")
    assert (done.status, "Verdict" in done.out) == (0, True), done.err
    run = store.read_run(*store.find_runs([tmp_path]))
    assert (run.curves.score, run.curves.names) == (LOSS, ("en", "de"))
    assert run.config["optimizer"]["lr"] == 1e-4

    tokens = Job(config(*on_text(root))).prepare().tasks[0].test.tokens.long()
    model = AutoModelForCausalLM.from_pretrained(root / "gpt2")
    before = model(tokens, labels=tokens).loss.item()
    model.load_state_dict(torch.load(run.folder / store.WEIGHTS))
    after = model(tokens, labels=tokens).loss.item()
    assert run.curves.values[[0, -1], 0] == pytest.approx([before, after], rel=1e-6)
    assert after < before


def test_a_stored_run_counts_only_while_the_pretrained_weights_are_the_same(root, tmp_path):
    folder = shutil.copytree(root / "gpt2", tmp_path / "model")
    settings = config(*on_text(root), f"model.id={folder}", f"output_dir={tmp_path / 'runs'}")
    first = stored(Job(settings))
    assert Job(settings).finished()
    shutil.rmtree(folder)
    tiny_models.llama(folder)
    with pytest.warns(RunWarning, match="the pretrained model has changed"):
        assert stored(Job(settings)).curves.values[0, 0] != first.curves.values[0, 0]


def test_lora_under_dropout_resumes_exactly_with_probes_and_a_mitigation(root, tmp_path):
    more = "adapter=lora", "mitigation=curriculum", "probe=[loss,update,angles,path]"
    more += "probe.path.points=2", "checkpoint_every=2"
    whole, broken = (
        Job(config(*on_text(root), *more, f"output_dir={tmp_path / name}")) for name in "ab"
    )
    killed_at(broken, 5)
    expected, resumed = stored(whole), stored(broken)
    assert resumed.record["resumed_at"] == 4
    assert resumed.record["weights_sha256"] == expected.record["weights_sha256"]
    assert resumed.probes == expected.probes
    layers = [name for name in expected.probes["update"] if name.startswith("layer")]
    assert layers and all("lora_" in name for name in layers)
    (line,) = expected.probes["path"].values()
    assert line[0] == pytest.approx(expected.curves.values[3, 0])
    assert expected.probes["loss"]["task 2"][6] == pytest.approx(expected.curves.values[6, 1])


def test_the_other_probes_serve_a_transformer_on_a_folder(root, tmp_path):
    probes = "probe=[classes,sharpness]", "probe.sharpness.samples=2"
    run = stored(Job(config(*on_images(root, "hf_vit"), *probes, f"output_dir={tmp_path}")))
    classes = [run.probes["classes"][f"task 1 class {label}"][0] for label in range(3)]
    assert sum(classes) / 3 == pytest.approx(run.curves.values[0, 0])
    assert run.probes["sharpness"]["old tasks"][0] > 0


@pytest.mark.parametrize(
    ("keys", "backbone", "new_head"),
    [
        ((), 1e-4, 1e-3),
        (("optimizer.lr=0.0005",), 5e-4, 1e-3),
        (("optimizer.lr=0.003",), 3e-3, 3e-3),
        (("lr_factors={backbone:0.5}",), 5e-5, 1e-4),
    ],
)
def test_a_new_head_learns_faster_unless_factors_are_given(root, keys, backbone, new_head):
    """Adam's first update moves a weight by its learning rate."""
    given = *on_images(root, "hf_backbone"), "optimizer.weight_decay=0", *keys
    state = TrainState(Job(config(*given)).prepare()).fork()
    model = state.experiment.model
    weights = [model.dinov2.layernorm.bias, model.classifier.weight]
    before = [weight.detach().clone() for weight in weights]
    state.update()
    moves = [(new - old).abs().max().item() for new, old in zip(weights, before, strict=True)]
    assert moves == pytest.approx([backbone, new_head], rel=0.01)


def test_lora_refuses_a_target_that_the_model_never_calls(root, tmp_path):
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 1}
    beit = f"model.id={tiny_models.save_timm(tmp_path, 'beit_base_patch16_224', **sizes)}"
    given = *on_images(root, "timm_resnet"), beit, "adapter=lora"
    Job(config(*given, "adapter.targets=[fc1]")).prepare()
    with pytest.raises(InputError, match=r"never calls its layer blocks\.0\.attn\.qkv"):
        Job(config(*given, "adapter.targets=[fc1,qkv]")).prepare()


def test_what_cannot_work_is_refused_before_the_first_update(root, tmp_path):
    for words, message in (
        ((*on_images(root, "hf_backbone"), "scenario.steps_per_task=[0,3]"), "would only guess"),
        ((*on_images(root, "hf_vit"), "normalise=true"), "its own normalisation"),
        ((*on_text(root), f"model.id={root / 'hf_vit'}"), "needs a causal language model"),
        ((*on_images(root, "hf_vit"), "adapter=lora", "freeze=[backbone]"), "leave out freeze"),
        ((*on_text(root), "probe=classes"), "needs a classifier"),
    ):
        job = Job(config(*words, f"output_dir={tmp_path}"))
        with pytest.raises(InputError, match=message):
            job.run(job.prepare(), progress=pytest.fail)


@pytest.mark.parametrize(("name", "runs", "trunks"), [("pacs", 6, 3), ("rewarming", 4, 1)])
def test_the_experiments_arms_share_their_trunks(root, tmp_path, name, runs, trunks):
    tiny = [*on_text(root), "scenario.steps_per_task=2", "schedule.warmup=1"]
    if name == "pacs":
        tiny = [*on_images(root, "timm_resnet"), "model.size=32", "scenario.order=[day,night]"]
        tiny += ["scenario.steps_per_task=1", "eval.samples=4"]
    entries = Composer([f"experiment={name}", *tiny, "seed=0", f"output_dir={tmp_path}"]).sweep()
    weights = {stored(Job(entry.config)).record["weights_sha256"] for entry in entries}
    assert (len(weights), len(list(tmp_path.glob(".trunks/*.pt")))) == (runs, trunks)
