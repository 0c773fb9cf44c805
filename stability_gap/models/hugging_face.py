"""Pretrained image classifiers and causal language models of Hugging Face's transformers."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.models.classifiers import Preprocessing, resize_head, trained_rows
from stability_gap.models.inspection import head
from stability_gap.models.pretrained import Pretrained, require
from stability_gap.objectives import LanguageModelling


class HuggingFace(Pretrained):
    """Load an image model with its own preprocessing, or a causal language model.

    Args:
        id: `owner/name[@revision]` on the hub, or a folder that `save_pretrained` has written.

    Example:
        stability-gap train model=hf model.id=facebook/dinov2-small
    """

    def __init__(self, id: str) -> None:
        require("transformers", "transformers", "model=hf")
        super().__init__(id)

    def data_arguments(self) -> dict[str, Any]:
        if self._takes_images():
            return {"transform": self._preprocessing()}
        tokenizer = self._read("AutoTokenizer")
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # What it makes without files.
            raise InputError(f"{self.id} has no tokenizer. Save one there with `save_pretrained`.")
        if positions := getattr(self._config.get_text_config(), "max_position_embeddings", None):
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        return {"tokenizer": tokenizer}

    def load(self, task: Task) -> nn.Module:
        model = self._classifier(task) if self._takes_images() else self._language_model(task)
        model.register_forward_hook(_only_logits)
        return model

    @cached_property
    def _config(self) -> Any:
        return self._read("AutoConfig")

    def _read(self, auto_class: str, **options: Any) -> Any:
        import transformers

        name, _, revision = (self.id, "", "") if Path(self.id).is_dir() else self.id.partition("@")
        return getattr(transformers, auto_class).from_pretrained(
            name, revision=revision or "main", trust_remote_code=False, **options
        )

    def _takes_images(self) -> bool:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

        if self._config.model_type == "timm_wrapper":
            raise InputError(f"{self.id} is a timm model. Set model=timm.")
        if type(self._config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return True
        if type(self._config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return False
        raise InputError(
            f"{self.id} is of the type {self._config.model_type}, which is neither an image "
            "classifier nor a causal language model."
        )

    def _read_weights(self, auto_class: str) -> tuple[Any, list[str]]:
        """Return the model, and the names of the matrices that its files lack."""
        model, report = self._read(
            auto_class, config=self._config, dtype=torch.float32, output_loading_info=True
        )
        matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1]
        return model, [name for name in matrices if name in report["missing_keys"]]

    def _refuse_missing(self, names: list[str]) -> None:
        if names:
            raise InputError(f"{self.id} has no weights for {names[0]}, which would be random.")

    def _classifier(self, task: Task) -> nn.Module:
        config = self._config
        labels = [config.id2label[row] for row in sorted(config.id2label)]
        config.num_labels = config.num_labels or task.classes  # With 0, there would be no head.
        model, missing = self._read_weights("AutoModelForImageClassification")
        layer = head(model)
        self._refuse_missing([n for n in missing if model.get_parameter(n) is not layer.weight])
        are_named = labels[:1] != ["LABEL_0"]
        rows = {} if missing else trained_rows(len(labels), labels if are_named else None, task)
        resize_head(layer, task.classes, rows)
        self.has_new_head = not rows
        names = task.class_names or [f"LABEL_{n}" for n in range(task.classes)]
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: row for row, name in enumerate(names)}
        self._preprocessing().attach(model, task)
        return model

    def _language_model(self, task: Task) -> nn.Module:
        if not isinstance(task.train.objective, LanguageModelling):
            raise InputError(f"{self.id} is a language model, so it needs data=text.")
        model, missing = self._read_weights("AutoModelForCausalLM")
        with torch.no_grad():
            first, second = model(input_ids=torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
        if not torch.allclose(first, second, rtol=1e-4, atol=1e-4):
            raise InputError(
                f"{self.id} is no causal language model: it sees the token that it is to predict."
            )
        self._refuse_missing(missing)
        if task.classes > (words := model.get_input_embeddings().num_embeddings):
            raise InputError(f"The tokenizer has {task.classes} tokens, but the model {words}.")
        model.config.use_cache = False  # Only generating text reads that cache.
        return model

    def _preprocessing(self) -> Preprocessing:
        """Split the processor into its two parts, and check that they give what it gives."""
        processor = self._read("AutoImageProcessor")
        resize = partial(_process, processor, do_rescale=False, do_normalize=False)
        black = _process(processor, Image.new("RGB", (64, 64), "black"))
        white = _process(processor, Image.new("RGB", (64, 64), "white"))
        deviation = 1 / (white - black).amax((1, 2))
        mean = -black.amax((1, 2)) * deviation
        parts = Preprocessing(resize, tuple(black.shape), mean.tolist(), deviation.tolist())

        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8))
        resized = parts(noise)
        expected = _process(processor, noise)
        fits = resized.dtype == torch.uint8 and resized.shape == parts.shape
        if not (fits and torch.allclose(parts.prepare(resized[None] / 255), expected, atol=1e-4)):
            raise InputError(
                f"The image processor of {self.id} does more than resize to one size and normalise."
            )
        return parts


def _process(processor: Any, image: Image.Image, **options: bool) -> Tensor:
    return processor(image, return_tensors="pt", **options)["pixel_values"][0]


def _only_logits(model: nn.Module, inputs: tuple[Tensor, ...], outputs: Any) -> Any:
    """Give a tensor for `model(inputs)`. A call by keywords, as `generate` makes, is left alone."""
    return outputs.logits if inputs else outputs
