"""Language models of Hugging Face, against their own losses on one text at a time."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from stability_gap import InputError, Recorder, Score

_rng = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(3, 30, (length,), generator=_rng) for length in (9, 3, 5, 9, 2)]
SMALL = {"vocab_size": 30, "initializer_range": 0.5, "bos_token_id": 1, "eos_token_id": 2}
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


@pytest.fixture
def score(tmp_path):
    def first_value(model, data, score="loss", **options):
        with Recorder(model, tmp_path, score=score, overwrite=True, **options) as recorder:
            recorder.start_task(data)
            recorder.step()
            return recorder.latest[0]

    return first_value


@pytest.fixture
def causal():
    torch.manual_seed(0)  # Its positions are relative, so that padding on the left moves nothing.
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **BERT)).eval()


def padded(texts, value=0, side="right"):
    return pad_sequence(texts, batch_first=True, padding_value=value, padding_side=side)


def over_tokens(losses, counts):
    return sum(loss.item() * count for loss, count in zip(losses, counts, strict=True)) / sum(
        counts
    )


def own_loss(model):
    losses = [model(text[None], labels=text[None]).loss for text in TEXTS]
    return pytest.approx(over_tokens(losses, [len(text) - 1 for text in TEXTS]), rel=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("labels", ["ignored", "with padding", "none"])
def test_padding_and_batches_do_not_change_a_causal_loss(score, causal, side, labels):
    data = {"input_ids": padded(TEXTS, 0, side), "attention_mask": padded(TEXTS, 0, side).sign()}
    if labels != "none":
        data["labels"] = padded(TEXTS, -100 if labels == "ignored" else 0, side)
    assert score(causal, hf.BatchEncoding(data), batch_size=2) == own_loss(causal)


FORMS = {
    "examples": ([{"input_ids": text.tolist()} for text in TEXTS], {"batch_size": 1}),
    "pairs": ((padded(TEXTS), padded(TEXTS, -100)), {}),
    "pairs moved by one": ((padded(TEXTS)[:, :-1], padded(TEXTS, -100)[:, 1:]), {}),
    "moved by one, and then padded": (
        (padded([text[:-1] for text in TEXTS]), padded([text[1:] for text in TEXTS], -100)),
        {"batch_size": 1},
    ),
    "labels with another padding": (
        {
            "input_ids": padded(TEXTS),
            "attention_mask": padded(TEXTS).sign(),
            "labels": padded(TEXTS, 1),
        },
        {"forward": lambda model, inputs, task: model(**inputs).logits},
    ),
    "a tokenizer's output": (
        [(hf.BatchEncoding({"input_ids": padded(TEXTS)}), padded(TEXTS, -100))],
        {},
    ),
    **{
        name: (
            {"input_ids": padded(TEXTS), "labels": padded(TEXTS, -100)},
            {"forward": forward, "batch_size": 2},
        )
        for name, forward in {
            "logits": lambda model, inputs, task: model(**inputs).logits,
            "only a loss": lambda model, inputs, task: model(**inputs).loss,
            "a tuple": lambda model, inputs, task: model(**inputs, return_dict=False),
        }.items()
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_moves_the_labels_by_one_exactly_once(score, causal, form):
    data, options = FORMS[form]
    assert score(causal, data, **options) == own_loss(causal)


@pytest.mark.parametrize("has_labels", [False, True])
def test_flattened_texts_do_not_see_each_other(score, causal, has_labels):
    batch = hf.DataCollatorWithFlattening()([{"input_ids": text.tolist()} for text in TEXTS])
    if not has_labels:
        del batch["labels"]
    assert score(causal, [batch]) == own_loss(causal)


def test_a_prompt_is_ignored_in_the_loss_and_the_accuracy(score, causal):
    tokens = torch.stack([TEXTS[0], TEXTS[3]])
    tokens[0, -1] = causal(tokens).logits[0, -2].argmax()
    data = {"input_ids": tokens, "labels": tokens.index_fill(1, torch.arange(5), -100)}
    output = causal(**data)
    assert score(causal, data, "perplexity") == pytest.approx(output.loss.exp().item(), rel=1e-5)
    right = (output.logits[:, 4:-1].argmax(-1) == tokens[:, 5:]).sum().item()
    assert score(causal, data, "accuracy") == 100 * right / 8 > 0


def test_a_masked_model_predicts_in_place_even_if_no_token_was_changed(score):
    model, tokens = hf.BertForMaskedLM(hf.BertConfig(**SMALL, **BERT)).eval(), padded(TEXTS)
    data = {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 15, -100)}
    assert score(model, data, batch_size=1) == pytest.approx(model(**data).loss.item(), rel=1e-5)
    with pytest.raises(InputError, match="no labels"):
        score(model, {"input_ids": tokens})


def test_a_classifier_of_texts(score):
    model = hf.BertForSequenceClassification(hf.BertConfig(**SMALL, **BERT)).eval()
    inputs = {"input_ids": padded(TEXTS), "attention_mask": padded(TEXTS).sign()}
    labels = torch.tensor([0, 1, 1, 0, 1])
    expected = model(**inputs, labels=labels).loss.item()
    assert score(model, inputs | {"label": labels}, batch_size=2) == pytest.approx(expected)


def test_the_encoders_padding_does_not_hide_a_decoders_labels(score):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = hf.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    model = hf.T5ForConditionalGeneration(config).eval()
    data = {"input_ids": padded(TEXTS), "attention_mask": padded(TEXTS).sign()}
    data["labels"] = padded(TEXTS[::-1], -100)
    assert score(model, data, batch_size=2) == pytest.approx(model(**data).loss.item(), rel=1e-5)


def test_a_plain_model_takes_its_labels_as_they_are_given(score):
    model, tokens = nn.Embedding(30, 30), torch.stack([TEXTS[0], TEXTS[3]])
    for labels in (tokens, tokens.roll(-1, 1)):
        expected = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).item()
        assert score(model, (tokens, labels)) == pytest.approx(expected)


def test_a_value_per_token_leaves_out_the_padding(score):
    mask = padded(TEXTS).sign()
    data = {"input": 2.0 * mask + 50, "attention_mask": mask, "labels": 55.0 * mask}
    error = Score("error", higher_is_better=False, function=F.l1_loss)
    assert score(nn.Identity(), data, error, batch_size=2) == 3
