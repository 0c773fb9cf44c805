"""What the name of a series says: which quantity it is, and which task it belongs to."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

_cached = lru_cache(maxsize=100_000)  # The runs of one file ask about the same names.


class Kind(Enum):
    ACCURACY = auto()
    LOSS = auto()
    SPREAD = auto()  # Of another series, such as its standard error. Or an error rate.
    OTHER = auto()  # A quantity that is known to be no accuracy.
    UNKNOWN = auto()


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


# The patterns match one word, and allow for words that run together, as in "valacc".
_ACCURACY = re.compile(r".*(acc|accs|acctask|accexp|accura.*)|acc(test|val|train)")
_LOSS = re.compile(r".*loss.*|nll|ce|xent|crossentropy|bpb|bpc|mse|rmse|mae")
_SPREAD = re.compile(
    r"std.*|.*std|se|sem|sd|sigma|var|variance|deviation|ci|iqr|spread|uncertainty|err|errors?"
)
_DERIVED = re.compile(r".*forget.*|forg|bwt|fwt|transfer|delta|diff|drop")
_QUANTITY = re.compile(
    r"ppl|perplexity|.*entropy|kl|ece|brier|wer|cer|grad|grads|gradient|.*norm|lr|learningrate"
    r"|.*time|timestamp|ms|secs?|seconds|duration|elapsed|latency|throughput|speed|fps|.*flops?"
    r"|mem|memory|gpu|cpu|util|utilization|usage|temperature|tokens|samples|count|size"
)
_BOOKKEEPING = _any_of(
    "unnamed date step steps iter iteration iterations index idx id row batch note notes comment "
    "comments hp x total overall all learning"
)
_EXTREMES = _any_of("min max best worst")
_BOUNDS = _any_of("lo hi low high lower upper")
MEANS = _any_of("mean avg average median")
TRAINING = _any_of("train training")
EVALUATION = _any_of("test val valid validation eval")
# These tell one family of accuracies from another, and never one task from another.
_QUALIFIERS = MEANS | TRAINING | EVALUATION | _any_of("epoch ema smoothed")
# These leave a name as likely to be an accuracy as `task_1` is.
_NEUTRAL = _QUALIFIERS | _any_of(
    "task t exp experience context domain column perf performance score value result percent pct "
    "fraction correct exact match run seed old new first second third on of top set split "
    "digits classes rot rotated deg degrees permuted "
    "mnist fmnist kmnist emnist fashion cifar svhn usps imagenet"
)
_PHRASES = {r"top.(?=\d)": "top", "dataloader.idx": "task", "per.second": "seconds"}
_TASK = re.compile(
    r"(task|exp|experience|context|domain|dataloader.idx|(?<![a-z])t)([ _/#=-]{0,5})(\d{1,9})", re.I
)
_LAST_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?=\D*$)")


def plain(name: str) -> str:
    """Return a name without its case, its punctuation and a unit in brackets."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.lower())


@_cached
def words(name: str) -> tuple[str, ...]:
    """Split a name at punctuation, digits and camel case. `top-5` stays one word, `top5`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for phrase, word in _PHRASES.items():
        text = re.sub(phrase, word, text)
    return tuple(re.findall(r"top\d(?!\d)|[^\W\d_]+|\d+", text))


def _is_accuracy(word: str) -> bool:
    return word == "top1" or bool(_ACCURACY.fullmatch(word))


@_cached
def kind(name: str) -> Kind:
    """Return the quantity that a name states. A spread of an accuracy is a spread."""
    found = words(name)
    if any(map(_SPREAD.fullmatch, found)) or "±" in name:
        return Kind.SPREAD
    if any(map(_DERIVED.fullmatch, found)):
        return Kind.OTHER
    if any(map(_LOSS.fullmatch, found)):
        return Kind.LOSS
    if any(map(_is_accuracy, found)):
        return Kind.ACCURACY
    return Kind.OTHER if any(map(_QUANTITY.fullmatch, found)) else Kind.UNKNOWN


@_cached
def may_be_task(name: str, score: Kind = Kind.ACCURACY) -> bool:
    """Whether a series of this name may be one task's `score`."""
    found, stated = set(words(name)), kind(name)
    if not found or found & _EXTREMES or stated not in (score, Kind.UNKNOWN):
        return False
    if stated == Kind.UNKNOWN:
        return not found & {*_BOOKKEEPING, "epoch", "epochs"}
    if task_number(name) is not None:
        return True
    return not found & _BOOKKEEPING and not any(map(_QUANTITY.fullmatch, found - {"entropy"}))


def is_derived(name: str) -> bool:
    """Whether a name states a spread or a change of some quantity."""
    return kind(name) == Kind.SPREAD or any(map(_DERIVED.fullmatch, words(name)))


def is_of_training(name: str) -> bool:
    """Whether a name says that its values come from training, and from no evaluation."""
    return bool(TRAINING & qualifiers(name)) and not EVALUATION & qualifiers(name)


def loss_words(name: str) -> frozenset[str]:
    """Return the words that say which loss a series is, such as `loss` or `mse`."""
    found = filter(_LOSS.fullmatch, words(name))
    return frozenset("loss" if "loss" in word else word for word in found)


def qualifiers(name: str) -> frozenset[str]:
    """Return the words that all tasks of one family share, such as `test` or `top5`."""
    return frozenset(w for w in words(name) if w in _QUALIFIERS or re.fullmatch(r"top\d", w))


@_cached
def label(name: str) -> tuple[str, ...]:
    """Return the words that are left to tell a series from the others of its family."""
    shared = qualifiers(name)
    return tuple(
        word
        for word in words(name)
        if not (word in shared or _is_accuracy(word) or _LOSS.fullmatch(word))
    )


def unknown_words(name: str) -> set[str]:
    """Return the words of a name that could be a quantity that we do not know."""
    return {word for word in label(name) if word not in _NEUTRAL and not word.isdigit()}


def shared_unknown(names: Sequence[str]) -> set[str]:
    """Return the unknown words that all names have, such as the `rate` of `a_rate`, `b_rate`."""
    return set.intersection(*map(unknown_words, names))


def only_name_tasks(names: Sequence[str]) -> bool:
    """Whether the names say which task each series is, and state no quantity: `task_1`."""
    if None in map(task_number, names):
        return not any(map(unknown_words, names))
    return not shared_unknown(names)


@_cached
def bounded(name: str) -> tuple[str, ...] | None:
    """For `acc_lower` or `acc_std`, return the words of what it belongs to. Otherwise None."""
    found = words(name)
    rest = tuple(word for word in found if word not in _BOUNDS and not _SPREAD.fullmatch(word))
    return rest if len(rest) < len(found) else None


def task_number(name: str) -> int | None:
    """Return the last number after a word like "task": Avalanche writes `Task000/Exp002`."""
    found = _TASK.findall(name)
    return int(found[-1][2]) if found else None


def last_number(name: str) -> int | None:
    found = _LAST_NUMBER.search(name)
    return int(found[0]) if found else None


def pattern(name: str) -> str:
    """Return the name with a star for its number: the same for one quantity on all tasks."""
    return _LAST_NUMBER.sub("*", name) if task_number(name) is None else _TASK.sub(r"\1\2*", name)
