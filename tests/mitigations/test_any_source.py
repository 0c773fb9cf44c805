"""Methods and mitigations on other sources than images in memory, and on tiny real models."""

import copy
import math

import numpy as np
import pytest
import tiny_models
import torch
from helpers import config, small_run
from torch import nn
from torch.nn.functional import normalize
from torch.testing import assert_close

from stability_gap import InputError
from stability_gap.data.text import Text
from stability_gap.methods import EWC, Batch, LwF
from stability_gap.mitigations import MitigationContext, NeuronalDecay
from stability_gap.models.inspection import head
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState

SHORT = ("scenario.steps_per_task=2", "accelerate=false")
QUICK = (*SHORT, "scenario.batch_size=4", "scenario.growing=false", "eval.samples=4", "threads=1")


@pytest.mark.parametrize(
    "chosen",
    [
        "method=replay method.buffer=9 mitigation=[er_ace,ncm,lpr,projection,head_start]",
        "method=derpp mitigation=[er_ace,ngm,neuronal_decay,curriculum,frozen_rows]",
        "method=lwf scenario.incremental=task",
        "method=ewc method.samples=3 method.strength=100",
        "method=agem method.per_task=5 mitigation=head_warmup",
    ],
)
def test_a_source_of_dicts_trains_as_the_images_do(chosen):
    given = *SHORT, "scenario=split_class", "scenario.tasks=2", "model.hidden=[8]", *chosen.split()
    images = small_run(*given)
    dicts = small_run(
        *given, "scenario._target_=remedies.as_dicts", "model._target_=remedies.ByName"
    )
    assert_close(dicts.model.network.state_dict(), images.model.state_dict())
    np.testing.assert_array_equal(dicts.curves.values, images.curves.values)


def bigram_model(*first_logits):
    """Two tokens. After token i, the logits are (first_logits[i], 0)."""
    return nn.Embedding.from_pretrained(torch.tensor([[x, 0.0] for x in first_logits]), False)


def test_ewcs_fisher_is_the_mean_over_the_tokens():
    """Each token's draw adds ±1/2 to the gradient of its row, and three in four tokens are 0."""
    method = EWC(strength=1, samples=200)
    text = Text(torch.tensor([[0, 0, 0, 1]] * 200))
    method.end_task(bigram_model(0, 0), [text], np.random.default_rng(0))
    assert method.fisher.tolist() == pytest.approx([3 / 16] * 2 + [1 / 16] * 2, rel=0.25)


def test_lwf_distils_every_token():
    method = LwF(strength=3, temperature=2)
    model = bigram_model(math.log(16), 0)  # Softened, 4/5 and 1/5 after token 0.
    text = Text(torch.tensor([[0, 0, 0, 1]]))
    method.end_task(model, [text], np.random.default_rng(0))
    nn.init.zeros_(model.weight)
    divergence = 0.8 * math.log(1.6) + 0.2 * math.log(0.4)
    loss = method.loss(model, Batch.of([text], [np.arange(1)]))
    assert loss.item() == pytest.approx(math.log(2) + 3 * 3 / 4 * divergence)


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    """Return what builds a run of a tiny real model, on a folder of images or on two texts."""
    root = tmp_path_factory.mktemp("real")
    images = tiny_models.image_domains(root / "images") / "day"
    files = ",".join(map(str, tiny_models.text_files(root / "texts", lines=30)))

    def prepare(name, overrides):
        if not (root / name).exists():
            getattr(tiny_models, name)(root / name)
        model = "model=timm" if name.startswith("timm") else "model=hf", f"model.id={root / name}"
        data = "data=folder", f"data.path={images}", "scenario=split_class", "scenario.tasks=3"
        if name in ("gpt2", "llama"):
            data = "data=text", f"data.files=[{files}]", "scenario=domains"
        return Job(config(*model, *data, *QUICK, *overrides.split())).prepare()

    return prepare


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("timm_resnet", "method=derpp freeze_batch_norm=true"),
        ("timm_vit", "method=replay freeze=[backbone]"),
        ("hf_vit", "method=reservoir adapter=lora precision=bf16"),
    ],
)
def test_the_heads_remedies_on_real_classifiers(prepare, name, overrides):
    chosen = "mitigation=[head_start,frozen_rows,head_warmup,er_ace,ncm,lpr]"
    run = prepare(name, f"{overrides} {chosen} optimizer.lr=1e-4 optimizer.weight_decay=0.1")
    state = TrainState(run)
    state.train(until=2)
    before = copy.deepcopy(run.model).eval()
    state.train(until=4)

    features = []
    head(before).register_forward_pre_hook(lambda _, given: features.append(given[0]))
    second = run.tasks[1].train
    before(second.fetch(np.arange(len(second)), None).inputs)
    weight = head(run.model).weight
    assert_close(weight[1], normalize(features[0]).mean(0), atol=3e-4, rtol=0)  # Two steps away.
    assert torch.equal(weight[0], head(before).weight[0])
    pairs = zip(run.model.parameters(), before.parameters(), strict=True)
    assert {now for now, then in pairs if not now.equal(then)} == set(head(run.model).parameters())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gpt2", "method=reservoir adapter=lora mitigation=[lpr,curriculum,projection,balanced]"),
        ("gpt2", "method=lwf mitigation=[neuronal_decay,head_warmup]"),
        ("llama", "method=replay mitigation=[ngm,adaptive_curriculum] mitigation.ngm.rate=0.01"),
        ("llama", "method=gem method.per_task=6 adapter=lora"),
    ],
)
def test_a_language_model_trains_alike_in_parts(prepare, name, overrides):
    given = f"{overrides} optimizer=sgd optimizer.lr=0.1"
    whole, in_parts = prepare(name, given), prepare(name, f"{given} accumulate=3")
    for run in (whole, in_parts):
        state = TrainState(run)
        state.train()
    assert_close(in_parts.model.state_dict(), whole.model.state_dict())
    assert state.scores[-1, 0] < state.scores[0, 0]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("method=derpp", "method=derpp needs a class per example"),
        ("mitigation=er_ace", "needs a class per example"),
        ("mitigation=ncm", "needs a class per example"),
        ("mitigation=frozen_rows", "needs a class per example"),
        ("mitigation=ngm", "tied to an embedding"),
        ("mitigation=head_warmup adapter=lora", "head is frozen"),
    ],
)
def test_what_a_language_model_cannot_do_is_refused(prepare, overrides, cause):
    with pytest.raises(InputError, match=cause):
        prepare("gpt2", overrides)


def test_ngm_gives_a_lora_update_the_gain_once(prepare):
    run = prepare("hf_vit", "adapter=lora mitigation=ngm optimizer.lr=0.01")
    TrainState(run).train(until=3)
    (ngm,) = run.mitigations.driver.mitigations
    layer = next(m for m in run.model.modules() if hasattr(m, "get_delta_weight"))
    merged = layer.base_layer.weight + layer.get_delta_weight("default")
    with run.evaluator.measuring():
        amplified = layer.base_layer.weight + layer.get_delta_weight("default")
    assert ngm.gain > 1.1
    assert_close(amplified, ngm.gain * merged)
    assert_close(layer.base_layer.weight + layer.get_delta_weight("default"), merged)


def test_neuronal_decay_takes_gpt2s_gelu_and_not_the_tanh_in_it():
    from transformers.activations import NewGELUActivation

    model = nn.Sequential(NewGELUActivation())
    inputs = torch.tensor([-9.0, 0, 9], requires_grad=True)
    loss = NeuronalDecay(1).loss(lambda: model(inputs).sum(), MitigationContext(model, 1, 0, None))
    assert loss.item() == pytest.approx(9 + 81)
