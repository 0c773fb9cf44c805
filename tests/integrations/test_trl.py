"""The callback under TRL's trainers and with PEFT, against losses computed one text at a time."""

import copy
import random

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from integrations.stored import curves_of
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from stability_gap import InputError
from stability_gap.integrations.transformers import GapCallback
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("ignore", "error::stability_gap.RunWarning")
WORDS = ["<pad>", "<eos>", "user", "assistant", *"abcdefghijkl"]
END = 1
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }} <eos> {% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
_rng = random.Random(0)
TEXTS = [[_rng.randrange(4, 16) for _ in range(_rng.randint(4, 8))] + [END] for _ in range(7)]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "<pad>", "eos_token": "<eos>", "chat_template": TEMPLATE}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def llama():
    """Its large weights make every token depend on its context."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=16, num_attention_heads=1, initializer_range=0.5, **sizes)
    return hf.LlamaForCausalLM(config)


def words(tokens):
    return " ".join(WORDS[token] for token in tokens if token != END)


def table(example):
    return datasets.Dataset.from_list([example(text) for text in TEXTS])


def arguments(folder, kind=trl.SFTConfig, **changes):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    sizes = {"max_steps": 2, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    return kind(str(folder), bf16=False, learning_rate=0.05, **quiet | sizes | changes)


def sft(folder, data, model=None, **changes):
    options = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    return trl.SFTTrainer(model or llama(), arguments(folder, **changes), **options)


def record(trainer, tests, **options):
    options = {"score": "loss"} | options
    gap = GapCallback({"old": tests}, output_dir=trainer.args.output_dir, **options)
    trainer.add_callback(gap)
    trainer.train()
    return gap


def first_and_last(gap):
    return curves_of(gap).values[[0, -1], 0].tolist()


@torch.no_grad()
def summed_loss(model, text, first=1):
    text = torch.tensor(text)
    logits = model.eval()(input_ids=text[None]).logits[0, -len(text) :]
    return functional.cross_entropy(logits[first - 1 : -1], text[first:], reduction="sum").item()


def loss(model, texts=TEXTS, first=1):
    total = sum(summed_loss(model, text, first) for text in texts)
    return pytest.approx(total / sum(len(text) - first for text in texts), rel=1e-4)


def tokens(text):
    return {"input_ids": text}


def masked(column):
    return lambda text: {"input_ids": text, column: [0] * 3 + [1] * (len(text) - 3)}


@pytest.mark.parametrize("padding_free", [False, True])
def test_packed_texts_are_scored_apart(tmp_path, padding_free):
    trainer = sft(tmp_path, table(tokens), packing=True, max_length=20, padding_free=padding_free)
    assert len(trainer.eval_dataset) < len(TEXTS)
    gap = record(trainer, trainer.eval_dataset)
    assert first_and_last(gap) == [loss(llama()), loss(trainer.model)]


@pytest.mark.parametrize(
    ("column", "only_completions", "first"),
    [("completion_mask", True, 3), ("completion_mask", None, 1), ("assistant_masks", None, 3)],
)
def test_masks_count_as_they_do_in_training(tmp_path, column, only_completions, first):
    data = table(masked(column))
    trainer = sft(tmp_path, data, completion_only_loss=only_completions)
    gap = record(trainer, data)
    assert first_and_last(gap) == [loss(llama(), first=first), loss(trainer.model, first=first)]


def test_the_masks_of_whole_tensors_count_too(tmp_path):
    texts = torch.tensor([text[:5] for text in TEXTS])
    data = {"input_ids": texts, "completion_mask": (torch.arange(5) >= 3).expand_as(texts)}
    trainer = sft(tmp_path, table(masked("completion_mask")), completion_only_loss=True)
    assert first_and_last(record(trainer, data))[0] == loss(llama(), texts.tolist(), first=3)


def conversation(text):
    turns = {"user": text[:2], "assistant": text[2:]}
    return {"messages": [{"role": role, "content": words(part)} for role, part in turns.items()]}


RAW = {
    "text": (lambda text: {"text": words(text)}, {"packing": True, "max_length": 20}, TEXTS, 1),
    "cut text": (tokens, {"max_length": 4}, [text[:4] for text in TEXTS], 1),
    "completion": (
        lambda text: {"prompt": words(text[:3]), "completion": " " + words(text[3:])},
        {},
        TEXTS,
        3,
    ),
    "conversation": (
        conversation,
        {"assistant_only_loss": True},
        [[2, *text[:2], 3, *text[2:]] for text in TEXTS],
        4,
    ),
}


@pytest.mark.parametrize("form", RAW)
def test_the_trainer_prepares_raw_data(tmp_path, form):
    example, changes, texts, first = RAW[form]
    trainer = sft(tmp_path, table(example), **changes)
    gap = record(trainer, list(map(example, TEXTS)))
    assert first_and_last(gap) == [loss(llama(), texts, first), loss(trainer.model, texts, first)]


def test_samples_of_a_packed_loader_are_whole_batches(tmp_path):
    trainer = sft(tmp_path, table(tokens), packing=True, max_length=20)
    loader = trainer.get_eval_dataloader()
    gap = record(trainer, loader, samples=1)
    losses = [llama()(**batch, use_cache=False).loss.item() for batch in loader]
    assert len(losses) == 2
    assert first_and_last(gap)[0] in [pytest.approx(value, rel=1e-5) for value in losses]


def pair(text):
    parts = {"prompt": text[:2], "chosen": text[2:], "rejected": text[::-1]}
    return {key: " " + words(part) for key, part in parts.items()}


def dpo(folder, adapter=None, **changes):
    options = {"train_dataset": table(pair), "processing_class": tokenizer()}
    reference = None if adapter else llama()
    config = arguments(folder, trl.DPOConfig, **changes)
    return trl.DPOTrainer(llama(), reference, config, peft_config=adapter, **options)


def dpo_loss(model):
    """Equation 7 of Rafailov et al. (2023), with a beta of 0.1."""
    margins, reference = [], llama()
    for text in TEXTS:
        rejected = [*text[:2], *text[-2::-1], END]
        gains = [summed_loss(reference, t, 2) - summed_loss(model, t, 2) for t in (text, rejected)]
        margins.append(0.1 * (gains[0] - gains[1]))
    return pytest.approx(-functional.logsigmoid(torch.tensor(margins)).mean().item(), rel=1e-4)


@pytest.mark.parametrize("variant", ["plain", "adapter", "precomputed", "loader"])
def test_dpo_records_its_own_loss_and_trains_as_without_the_callback(tmp_path, variant):
    def make():
        adapter = peft.LoraConfig(task_type="CAUSAL_LM") if variant == "adapter" else None
        precomputes = variant == "precomputed"
        return dpo(tmp_path, adapter, logging_steps=1, precompute_ref_log_probs=precomputes)

    (plain := make()).train()
    trainer = make()
    data = trainer.get_eval_dataloader(trainer.train_dataset) if variant == "loader" else None
    gap = record(trainer, data or table(pair))
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert trainer.state.log_history[:-1] == plain.state.log_history[:-1]
    assert not any(trainer._metrics["eval"].values())
    assert first_and_last(gap) == [dpo_loss(llama()), dpo_loss(trainer.model)]
    assert first_and_last(gap)[1] < 0.69


def test_preferences_have_no_accuracy(tmp_path):
    with pytest.raises(InputError, match='score="loss"'):
        record(dpo(tmp_path), table(pair), score="accuracy")


def test_plain_texts_under_dpo_get_their_cross_entropy(tmp_path):
    gap = record(trainer := dpo(tmp_path), table(tokens))
    assert first_and_last(gap) == [loss(llama()), loss(trainer.model)]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt", "prefix"],
)
def test_adapters(tmp_path, config):
    model = peft.get_peft_model(llama(), copy.deepcopy(config))
    before = loss(model)
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer = hf.Trainer(model, arguments(tmp_path, hf.TrainingArguments), collator, table(tokens))
    assert first_and_last(record(trainer, table(tokens))) == [before, loss(model)]


def test_logging_leaves_the_trainers_running_metrics_alone(tmp_path):
    plain, logging = (sft(tmp_path, table(tokens), logging_steps=2) for _ in range(2))
    plain.train()
    gap = record(logging, table(tokens), log=True)
    own = [entry for entry in logging.state.log_history if "gap/loss/old" not in entry]
    assert own[0] == plain.state.log_history[0]
    assert "mean_token_accuracy" in own[0]
    logged = [entry.get("gap/loss/old") for entry in logging.state.log_history]
    assert list(filter(None, logged)) == pytest.approx(curves_of(gap).values[:, 0])


def test_trls_own_settings_tell_runs_apart(tmp_path):
    gaps = [record(dpo(tmp_path, beta=beta, max_steps=1), table(pair)) for beta in (0.1, 0.5)]
    assert [store.read_run(gap.folder).config["trainer"]["beta"] for gap in gaps] == [0.1, 0.5]
