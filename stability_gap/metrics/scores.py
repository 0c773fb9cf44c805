"""What a curve measures: an accuracy, a loss, or a user's own score."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from stability_gap.errors import InputError, suggest
from stability_gap.utils.checks import check_bool

MAX_NAME = 120  # Characters of a name or a unit.


@dataclass(frozen=True)
class Score:
    """Describe a score of your own. Scores are alike if name, direction and unit agree.

    Args:
        name: What tables and plots call it.
        higher_is_better: Its direction. A gap is positive when the score got worse.
        unit: Such as "cm", or "" for none.
        function: Only for recording: `function(outputs, labels)`, or a torchmetrics metric.
            docs/scores.md says what it is given.

    Example:
        error = Score("error", higher_is_better=False, unit="cm", function=F.l1_loss)
        recorder = Recorder(model, score=error)
    """

    name: str
    _: KW_ONLY
    higher_is_better: bool
    unit: str = ""
    function: Callable[..., Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_bool("A score's higher_is_better", self.higher_is_better)
        for key, text in (("name", self.name), ("unit", self.unit)):
            if not isinstance(text, str) or not text.isprintable() or len(text) > MAX_NAME:
                raise InputError(
                    f"A score's {key} must be one line of at most {MAX_NAME} characters, "
                    f"not {text!r}."
                )
        if not self.name.strip():
            raise InputError("A score needs a name.")
        if self.function is not None and not callable(self.function):
            raise InputError(f"A score's function cannot be a {type(self.function).__name__}.")

    @property
    def sign(self) -> int:
        """The factor that turns values into ones for which higher is better."""
        return 1 if self.higher_is_better else -1

    @property
    def label(self) -> str:
        """The name with its unit, as on an axis."""
        return f"{self.name} ({self.unit})" if self.unit else self.name

    @property
    def difference_unit(self) -> str:
        """The unit of a difference between two values."""
        return "points" if self.unit == "%" else self.unit

    def to_config(self) -> dict[str, Any]:
        """Return what a stored run keeps under `eval.score`."""
        return {"name": self.name, "higher_is_better": self.higher_is_better, "unit": self.unit}


ACCURACY = Score("accuracy", higher_is_better=True, unit="%")
LOSS = Score("loss", higher_is_better=False, unit="nats")
PERPLEXITY = Score("perplexity", higher_is_better=False)
SCORES = {score.name: score for score in (ACCURACY, LOSS, PERPLEXITY)}


def as_score(score: str | Score) -> Score:
    """Return the score that a user has named or described."""
    if isinstance(score, Score):
        return score
    if isinstance(score, str) and score in SCORES:
        return SCORES[score]
    advice = f"{suggest(score, SCORES)} " if isinstance(score, str) else ""
    raise InputError(
        f"The direction of the score {score!r} is unknown. {advice}Describe a score of your own "
        "as stability_gap.Score(name, higher_is_better=..., unit=..., function=...)."
    )


def score_of(config: Mapping[str, Any]) -> Score:
    """Return the score of a stored run's config, or raise ValueError if that is damaged."""
    settings = config.get("eval")
    if not isinstance(settings, Mapping) or "score" not in settings:
        return ACCURACY
    stored = settings["score"]
    if not isinstance(stored, Mapping) or stored.keys() != ACCURACY.to_config().keys():
        raise ValueError("eval.score must hold name, higher_is_better and unit")
    return Score(**stored)
