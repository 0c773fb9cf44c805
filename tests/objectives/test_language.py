"""The loss of a causal language model, against the model's own."""

import numpy as np
import pytest
import tiny_models
import torch

from stability_gap.data.batches import Batch
from stability_gap.data.text import Text
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.objectives import LanguageModelling

TOKENS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (100, 32)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_models.llama(tmp_path_factory.mktemp("lm")))
    model.lm_head.weight.data *= 30  # So that the tokens' losses differ.
    return model


@torch.no_grad()
def test_the_losses_are_the_models_own_with_tokens_left_out(model):
    tokens = TOKENS[:3]
    labels = tokens.clone()
    labels[0, :20] = -100
    batch = Batch({"input_ids": tokens}, labels)
    each = [model(tokens[[row]], labels=labels[[row]]).loss for row in range(3)]
    torch.testing.assert_close(LanguageModelling().loss(model, batch), torch.stack(each))
    total, count = LanguageModelling().evaluate(model, batch)
    assert count == 12 + 31 + 31
    torch.testing.assert_close(total / count, model(tokens, labels=labels).loss)


def test_evaluation_holds_the_logits_of_a_few_rows_at_a_time(model):
    expected = model(TOKENS, labels=TOKENS).loss.item()
    rows = []
    evaluator = Evaluator(model, ReferenceEngine([Text(TOKENS)]), undo_hooks=False)
    with model.lm_head.register_forward_hook(lambda _, given, logits: rows.append(len(logits))):
        assert evaluator.evaluate([np.arange(100)])[0].value == pytest.approx(expected, rel=1e-6)
    assert rows == [32, 32, 32, 4]
