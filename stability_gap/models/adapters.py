"""Adapters: a few new weights that train in place of a model's own."""

import re
import warnings
from collections.abc import Sequence

from torch import nn

from stability_gap.errors import ConfigError, InputError
from stability_gap.models.inspection import head
from stability_gap.models.pretrained import require
from stability_gap.utils.checks import check_float, check_int


def lora(
    model: nn.Module, rank: int, alpha: float, dropout: float, targets: list[str] | None
) -> nn.Module:
    """Freeze a model and add peft's low-rank adapters (Hu et al., ICLR 2022), in place.

    A classifier's head goes on training. A language model's does not: it has a row for every
    token, and is often the embedding too.

    Args:
        model: Any model.
        rank: The rank of each layer's update.
        alpha: The update is scaled by `alpha / rank`.
        dropout: The rate on the adapters' inputs.
        targets: The names of the layers, or their ends, such as `qkv`. By default, every linear
            layer and every plain convolution but the head.

    Returns:
        The same model.

    Example:
        stability-gap train model=timm model.id=resnet18.a1_in1k adapter=lora adapter.rank=4
    """
    require("peft", "lora", "adapter=lora")
    from peft import LoraConfig, inject_adapter_in_model

    output_layer = head(model)
    is_language_model = getattr(model, "get_output_embeddings", lambda: None)() is not None
    trained = [] if is_language_model else [p for p in output_layer.parameters() if p.requires_grad]
    config = LoraConfig(
        r=check_int("adapter.rank", rank, 1, 2**16),
        lora_alpha=check_float("adapter.alpha", alpha, 0, ends=False),  # type: ignore[arg-type]
        lora_dropout=check_float("adapter.dropout", dropout, 0, 1),
        target_modules="|".join(map(re.escape, _target_names(model, output_layer, targets))),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer.
        inject_adapter_in_model(config, model)
    for parameter in trained:
        parameter.requires_grad_(True)
    return model


def check_adapters_are_called(model: nn.Module, called: Sequence[nn.Module]) -> None:
    """Refuse an adapter on a layer whose weights the model reads without calling it, as BEiT does.

    Such an adapter would silently learn nothing.
    """
    for name, layer in model.named_modules():
        if name.endswith(".lora_A.default") and layer not in called:
            raise InputError(
                f"The model never calls its layer {name.removesuffix('.lora_A.default')}, so an "
                "adapter on it would learn nothing. Choose other adapter.targets."
            )


def check_adapters_train(model: nn.Module) -> None:
    """Refuse a run that would pass for LoRA, while `freeze` has frozen all its adapters."""
    adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
    if adapters and not any(weight.requires_grad for weight in adapters):
        raise InputError(
            "freeze covers all of LoRA's adapters, so they would learn nothing. adapter=lora "
            "freezes the backbone by itself: leave out freeze."
        )


def _target_names(
    model: nn.Module, output_layer: nn.Module, targets: list[str] | None
) -> list[str]:
    """Return the layers' full names. peft by itself would pass over a misspelt target."""
    names = [n for n, layer in model.named_modules() if layer is not output_layer and _fits(layer)]
    if not names:
        raise InputError("adapter=lora needs a linear layer or a convolution before the head.")
    if targets is None:
        return names
    if not isinstance(targets, list) or not targets:
        raise ConfigError(
            "adapter.targets must be a list of layers, as in 'adapter.targets=[qkv]'."
        )
    chosen = []
    for target in targets:
        matches = [name for name in names if f".{name}".endswith(f".{target}")]
        if not matches:
            ends = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise InputError(f"adapter.targets: no layer ends in '{target}'. Choose from: {ends}.")
        chosen += matches
    return chosen


def _fits(layer: nn.Module) -> bool:
    """A subclass of `Conv2d` may pad in its own way, which peft's adapter would not follow."""
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer.

    is_plain_convolution = type(layer) is nn.Conv2d and layer.groups == 1
    return is_plain_convolution or isinstance(layer, nn.Linear | Conv1D)
