"""Tiny real architectures with random weights, saved as their libraries do, and data for them.

Each function writes into `folder` and returns it. Nothing is downloaded.
"""

import numpy as np
from PIL import Image

from stability_gap.utils.isolation import seeded

CLASSES = ("blue", "green", "red")
POSITIONS = 32
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_WORDS = {
    "en": "the cat dog sat ran on under a mat tree and then slept",
    "de": "die Katze Hündin saß lief auf über einer Wiese Brücke und dann schlief",
}


@seeded(0)
def save_timm(folder, name, classes=3, names=None, **arguments):
    import timm

    described = {"input_size": (3, 32, 32), "crop_pct": 0.8, "interpolation": "bicubic"}
    described |= {"mean": _STATISTICS["image_mean"], "std": _STATISTICS["image_std"]}
    model = timm.create_model(
        name, num_classes=classes, pretrained_cfg_overlay=described, **arguments
    )
    labels = {"label_names": list(names)} if names else None
    timm.models.save_for_hf(model, folder, labels, arguments, safe_serialization=True)
    return folder


def timm_resnet(folder, classes=3, names=None):
    """A ResNet with batch norm, for 32 × 32 pixels."""
    return save_timm(
        folder, "test_resnet", classes, names, channels=(8, 8, 8, 8), zero_init_last=False
    )


def timm_vit(folder, classes=3, names=None):
    return save_timm(folder, "test_vit", classes, names, img_size=32, embed_dim=16, depth=1)


@seeded(0)
def hf_vit(folder, labels=3):
    """A classifier. `labels` is the number of its classes, or their names."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    named = {"num_labels": labels} if type(labels) is int else {"id2label": dict(enumerate(labels))}
    config = ViTConfig(
        image_size=32, intermediate_size=16, initializer_range=0.5, **_LAYERS, **named
    )
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessor(size={"height": 32, "width": 32}, **_STATISTICS).save_pretrained(folder)
    return folder


@seeded(0)
def hf_backbone(folder):
    """A DINOv2 without a head. Its processor resizes and then crops."""
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(image_size=28, mlp_ratio=1, **_LAYERS)).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 28, "width": 28}}
    BitImageProcessor(**sizes, **_STATISTICS).save_pretrained(folder)
    return folder


@seeded(0)
def gpt2(folder, dropout=0.0):
    """A language model whose head is tied to its embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    GPT2LMHeadModel(GPT2Config(**_byte_tokenizer(folder), **dropouts)).save_pretrained(folder)
    return folder


@seeded(0)
def llama(folder):
    """A language model whose tokenizer starts each text with a special token."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**_byte_tokenizer(folder, "<s> $A"), intermediate_size=32)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _byte_tokenizer(folder, template="$A"):
    """Save a tokenizer with a token per byte, and return the config of a model for it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(template, None, [("<s>", 256)])
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    special = {"bos_token_id": 256, "eos_token_id": 256}
    return {"vocab_size": 257, "max_position_embeddings": POSITIONS, **special, **_LAYERS}


def text_files(folder, lines=200):
    """Write en.txt and de.txt, of random words, and return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for language, words in _WORDS.items():
        text = "".join(" ".join(rng.choice(words.split(), 8)) + ".\n" for _ in range(lines))
        (folder / f"{language}.txt").write_text(text, "utf-8")
    return [folder / f"{language}.txt" for language in _WORDS]


def image_domains(folder, per_class=10):
    """Write DOMAIN/CLASS/N.png: noise of various sizes, tinted by its class."""
    rng = np.random.default_rng(0)
    for domain, brightness in (("day", 100), ("night", 0)):
        for channel, name in zip((2, 1, 0), CLASSES, strict=True):
            (folder / domain / name).mkdir(parents=True)
            for number in range(per_class):
                pixels = brightness + rng.integers(0, 90, (*rng.integers(30, 50, 2), 3))
                pixels[..., channel] += 60
                image = Image.fromarray(pixels.astype(np.uint8))
                image.save(folder / domain / name / f"{number}.png")
    return folder
