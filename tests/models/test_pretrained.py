"""Pretrained models, against the libraries' own pipelines on tiny real architectures."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
from PIL import Image
from torch import nn

from stability_gap.config.targets import TargetConfig
from stability_gap.data import Examples, Task
from stability_gap.data.text import Text
from stability_gap.errors import InputError
from stability_gap.models import HuggingFace, Timm, cnn, lora, pretrained
from stability_gap.models.inspection import examples_per_pass, head

PICTURES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    for shape in ((50, 37, 3), (20, 64, 3), (41, 41))
]
TOKENS = Text(torch.arange(24).view(3, 8))
TEXT = Task(TOKENS, TOKENS, 257)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    names = ("timm_resnet", "timm_vit", "hf_vit", "hf_backbone", "gpt2")
    return {name: str(getattr(tiny_models, name)(root / name)) for name in names}


def images(classes=3, names=None, shape=(3, 32, 32), dtype=torch.uint8):
    pixels = torch.full((2, int(np.prod(shape))), 9, dtype=dtype)
    examples = Examples(pixels, torch.arange(2), shape)
    return Task(examples, examples, classes, class_names=names)


def opened(saved, name, **options):
    return (Timm if name.startswith("timm") else HuggingFace)(saved[name], **options)


def config(folder, kind="HuggingFace"):
    return TargetConfig("model", f"stability_gap.models.{kind}", {"id": str(folder)})


def own_pipeline(saved, name):
    """Return the library's model, and its input for `PICTURES`, as its own manual makes them."""
    colour = [picture.convert("RGB") for picture in PICTURES]
    if name.startswith("timm"):
        import timm

        model = timm.create_model(f"local-dir:{saved[name]}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model, torch.stack(list(map(transform, colour)))
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    inputs = AutoImageProcessor.from_pretrained(saved[name])(colour, return_tensors="pt")
    return AutoModelForImageClassification.from_pretrained(saved[name]), inputs["pixel_values"]


@pytest.mark.parametrize("name", ["timm_resnet", "timm_vit", "hf_vit", "hf_backbone"])
def test_files_and_images_in_memory_give_the_librarys_own_logits(saved, name):
    theirs, inputs = own_pipeline(saved, name)
    source = opened(saved, name)
    ours = source.load(images()).eval()
    assert source.has_new_head == (name == "hf_backbone")
    if source.has_new_head:
        theirs.classifier = head(ours)
    expected = theirs(inputs)
    expected = getattr(expected, "logits", expected)

    transform = source.data_arguments()["transform"]
    decoded = torch.stack(list(map(transform, PICTURES)))
    assert (decoded.dtype, decoded.shape[1:]) == (torch.uint8, transform.shape)
    torch.testing.assert_close(ours(decoded / 255), expected, rtol=1e-4, atol=1e-5)
    for picture, row in zip(PICTURES, expected, strict=True):
        as_it_is = torch.tensor(np.atleast_3d(picture)).permute(2, 0, 1)[None] / 255
        torch.testing.assert_close(ours(as_it_is)[0], row, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (("cat", "dog", "fox"), {0: 1, 1: 2, 2: 0}),  # The same classes, sorted.
        (("dog", "fox"), {0: 2, 1: 0}),
        (("ant", "cat", "dog", "fox"), {1: 1, 2: 2, 3: 0}),  # One new class.
        (("ant", "bee", "cat"), {}),  # As many, but others.
        (None, {0: 0, 1: 1, 2: 2}),
    ],
)
@pytest.mark.parametrize("make", [tiny_models.hf_vit, tiny_models.timm_vit])
def test_a_head_keeps_the_rows_of_the_classes_that_it_knows(tmp_path, make, names, rows):
    from safetensors.torch import load_file

    labels = ["fox", "cat", "dog"]
    if make is tiny_models.hf_vit:
        source, key = HuggingFace(str(make(tmp_path, labels))), "classifier.weight"
    else:
        source, key = Timm(str(make(tmp_path, names=labels))), "head.weight"
    weight = head(source.load(images(len(names or labels), names))).weight
    same = (weight[:, None] == load_file(tmp_path / "model.safetensors")[key]).all(2)
    assert dict(same.nonzero().tolist()) == rows
    assert (len(weight), source.has_new_head) == (len(names or labels), not rows)


def test_a_backbone_has_learnt_no_classes_although_its_config_names_two(saved, tmp_path):
    headless = Timm(str(tiny_models.timm_resnet(tmp_path, classes=0)))
    for source in (opened(saved, "hf_backbone"), headless):
        assert (head(source.load(images(2))).out_features, source.has_new_head) == (2, True)


def test_two_heads_are_kept_or_replaced_together(tmp_path):
    sizes = {"img_size": 32, "embed_dim": 6, "depth": 1}
    source = Timm(str(tiny_models.save_timm(tmp_path, "deit_tiny_distilled_patch16_224", **sizes)))
    for classes in (3, 2):
        model = source.load(images(classes))
        assert (model.head_dist.out_features, source.has_new_head) == (classes, classes == 2)
    with pytest.raises(InputError, match="has 2 heads"):
        head(model)


@pytest.mark.parametrize("name", ["timm_resnet", "timm_vit"])
def test_a_timm_model_takes_another_size(saved, name):
    source = opened(saved, name, size=48)
    decoded = source.data_arguments()["transform"](PICTURES[0])
    assert decoded.shape == (3, 48, 48)
    assert source.load(images()).eval()(decoded[None] / 255).shape == (1, 3)


def test_a_pass_is_sized_by_what_the_model_makes_of_small_images(saved):
    small = images(shape=(1, 8, 8))
    model = opened(saved, "timm_resnet", size=224).load(small)
    assert examples_per_pass(model, small.test, 128) == 13
    assert examples_per_pass(nn.Identity(), small.test, 128) == 128


def test_a_language_model_stays_tied_and_keeps_its_own_interface(saved):
    model = opened(saved, "gpt2").load(TEXT)
    assert head(model).weight is model.get_input_embeddings().weight
    assert torch.equal(model(TOKENS.tokens), model(input_ids=TOKENS.tokens).logits)


@pytest.mark.parametrize("name", ["timm_resnet", "timm_vit", "hf_backbone", "gpt2"])
def test_lora_starts_at_the_same_function_and_trains_adapters_and_a_classifiers_head(saved, name):
    task = TEXT if name == "gpt2" else images()
    model = opened(saved, name).load(task).eval()
    inputs = task.train.fetch(np.arange(2), None).inputs
    before, output_layer = model(inputs), head(model)
    lora(model, rank=2, alpha=4, dropout=0, targets=None)
    assert torch.equal(model(inputs), before) and head(model) is output_layer

    model(inputs).square().sum().backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    others = {weight for name, weight in trained.items() if "lora_" not in name}
    assert others == (set() if name == "gpt2" else set(output_layer.parameters()))
    assert all(weight.grad is not None for weight in trained.values())
    assert len(trained) - len(others) >= 8


def test_lora_targets_are_checked_and_serve_any_model(saved):
    def adapted(model, targets):
        lora(model, rank=2, alpha=4, dropout=0, targets=targets)
        return [name for name, layer in model.named_modules() if hasattr(layer, "lora_A")]

    assert adapted(cnn((1, 8, 8), 3, [2], [4]), None) == ["0", "4"]
    assert adapted(opened(saved, "timm_vit").load(images()), ["qkv"]) == ["blocks.0.attn.qkv"]
    with pytest.raises(InputError, match=r"ends in 'kv'\. Choose from: fc1, fc2, proj, qkv"):
        adapted(opened(saved, "timm_vit").load(images()), ["qkv", "kv"])


def test_the_head_of_a_wrapped_model_is_the_copy_that_trains():
    from peft import LoraConfig, get_peft_model

    wanted = LoraConfig(target_modules=["0"], modules_to_save=["1"])
    model = get_peft_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), wanted)
    assert (head(model).out_features, head(model).weight.requires_grad) == (3, True)
    with pytest.raises(InputError, match="no head"):
        head(nn.Conv2d(1, 1, 1))


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("hf_vit", TEXT, "takes grey or colour images"),
        ("gpt2", images(), "needs data=text"),
        ("gpt2", replace(TEXT, classes=300), "300 tokens, but the model 257"),
        ("timm_vit", images(dtype=torch.float32), "normalises the images itself"),
    ],
)
def test_data_that_do_not_suit_the_model_are_refused(saved, name, task, message):
    with pytest.raises(InputError, match=message):
        opened(saved, name).load(task)


def test_a_model_that_would_give_a_wrong_number_is_refused(saved, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 257}
    BertForMaskedLM(BertConfig(**sizes, initializer_range=0.2)).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="sees the token that it is to predict"):
        HuggingFace(str(tmp_path / "bert")).load(TEXT)
    with pytest.raises(InputError, match="has no tokenizer"):
        pretrained.data_arguments(config(tmp_path / "bert"))

    deeper = shutil.copytree(saved["gpt2"], tmp_path / "deeper")
    described = json.loads((deeper / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(described | {"n_layer": 2}))
    with pytest.raises(InputError, match=r"no weights for transformer\.h\.1"):
        HuggingFace(str(deeper)).load(TEXT)


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    described = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match="needs code of its own"):
        pretrained.data_arguments(config(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_wrong_model_or_a_missing_library_is_named(saved, monkeypatch):
    for model, message in (
        (config("resnet81", "Timm"), "resnet81: Unknown model"),
        (config("./gone"), "gone is not a folder"),
        (config(saved["gpt2"], "Timm"), "Try model=hf"),
        (config(saved["timm_vit"]), "Set model=timm"),
    ):
        with pytest.raises(InputError, match=message):
            pretrained.data_arguments(model)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"model=timm needs timm: pip install '\.\[timm\]'"):
        Timm("resnet18")


def test_the_digest_follows_the_weights_in_a_folder_and_in_the_hubs_cache(
    saved, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    by_name = config("resnet18.a1_in1k", "Timm")
    assert pretrained.digest(by_name) is None
    repository = tmp_path / "models--timm--resnet18.a1_in1k"
    folder = shutil.copytree(saved["timm_resnet"], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(folder.name)

    def digests():
        return {pretrained.digest(by_name), pretrained.digest(config(folder, "Timm"))}

    before = digests()
    (folder / "README.md").write_text("A model card.")
    assert digests() == before and None not in before
    tiny_models.timm_resnet(folder, classes=4)
    assert not digests() & before
