"""The code and data that a run is made from, and whether a stored one was made from the same."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from stability_gap.config.schema import Settings
from stability_gap.data.fingerprint import data_digest, fingerprint
from stability_gap.runs.record import Record, package_versions
from stability_gap.training.provenance.modules import ModuleFile
from stability_gap.training.provenance.user_code import Code, read_code

# What each digest of the inputs is of.
_INPUTS = {
    "data_sha256": "the dataset",
    "tasks_sha256": "what your scenario returns",
    "init_weights_sha256": "the file of init_weights",
    "pretrained_sha256": "the pretrained model",
}
# Targets of ours that run another package's code, so that its version counts.
_WRAPPERS = {
    "stability_gap.optimizers.sam": "pytorch_optimizer.SAM",
    "stability_gap.models.Timm": "timm.create_model",
    "stability_gap.models.HuggingFace": "transformers.AutoModel",
    "stability_gap.models.lora": "peft.LoraConfig",
}


@dataclass
class _Shared:
    """What one command has read in this process."""

    sources: dict[str, ModuleFile] = field(default_factory=dict)
    code: dict[tuple[str, ...], Code] = field(default_factory=dict)
    own_data: dict[str, Record] = field(default_factory=dict)


class Origin:
    """What one run is made from. Each part is read when it is first needed.

    The runs of one `invocation` share what was read. A sweep's worker therefore goes on with the
    code that it has loaded, and under that code's digest, while the user edits the files.
    """

    def __init__(self, config: Mapping[str, Any], settings: Settings, invocation: str) -> None:
        self._targets = tuple(sorted(set(_targets(config))))
        self._settings = settings
        self._shared = _shared_by(invocation)

    @property
    def code(self) -> Code:
        self.load_code()
        return self._shared.code[self._targets]

    def load_code(self) -> None:
        """Read and import the user's code. Do so before calling it: it may have been edited."""
        shared = self._shared
        if self._targets not in shared.code:
            shared.code[self._targets] = read_code(self._targets, shared.sources)

    @cached_property
    def files(self) -> Record:
        """The digests of the files that the settings name."""
        return file_digests(self._settings)

    @cached_property
    def own_data(self) -> Record:
        """The digests of what the user's own dataset and scenario return."""
        settings = self._settings
        if settings.data.is_builtin and settings.scenario.tasks.is_builtin:
            return Record()
        key = repr((self.code.digest, settings.data, settings.scenario.tasks, settings.eval.split))
        if key not in self._shared.own_data:
            from stability_gap.training.tasks import read_own_data  # It imports torch.

            self._shared.own_data[key] = read_own_data(settings)
        return self._shared.own_data[key]

    @property
    def inputs(self) -> Record:
        return self.files | self.own_data

    def record(self) -> Record:
        """Return what a run or a checkpoint stores about its origin."""
        record = self.inputs
        if self.code.digest:
            record["code_sha256"] = self.code.digest
            record["code_edited_at"] = self.code.edited_at
        if self.code.versions:
            record["versions"] = self.code.versions
        return record

    def change_since(self, stored: Mapping[str, Any], stored_at: float) -> str | None:
        """Say what differs from a record that was stored at this time, or return None.

        Releases up to 0.5.0 stored no digest of the code, so only the files' times can tell. An
        input that the record has no digest of, or whose file is gone, counts as unchanged.
        """
        if "code_sha256" in stored:
            if stored["code_sha256"] != self.code.digest:
                return "your code has changed since"
        elif self.code.edited_at > stored_at:
            return "it does not say which code made it, and yours is newer"
        for package, old in package_versions(stored).items():
            if (new := self.code.versions.get(package, old)) != old:
                return f"it was made with {package} {old}, and this is {new}"
        for key, what in _INPUTS.items():
            if key in stored and self.inputs.get(key, stored[key]) != stored[key]:
                return f"{what} has changed since"
        return None


@lru_cache(maxsize=1)
def _shared_by(invocation: str) -> _Shared:
    return _Shared()


def _targets(value: Any) -> Iterator[str]:
    """Yield every `_target_` of a config, those of arguments and of a branch too."""
    if isinstance(value, Mapping):
        if isinstance(target := value.get("_target_"), str):
            yield _WRAPPERS.get(target, target)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets(item)


def file_digests(settings: Settings) -> Record:
    """Return the SHA-256 of each input that no checksum vouches for, and that can be read here."""
    digests = Record()
    if digest := data_digest(settings):
        digests["data_sha256"] = digest
    if settings.init_weights and (digest := fingerprint(settings.init_weights)):
        digests["init_weights_sha256"] = digest
    if "id" in settings.model.arguments:
        from stability_gap.models import pretrained  # It imports torch.

        if digest := pretrained.digest(settings.model):
            digests["pretrained_sha256"] = digest
    return digests
