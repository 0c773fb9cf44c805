"""What the remedies do in an update of any trainer. Each trainer's adapter says when."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import on_device
from stability_gap.evaluation.predictions import Forward, unwrapped
from stability_gap.evaluation.scoring import checked_score
from stability_gap.guard.own_loop import Guard, Loss, replicated, take_from_first_process
from stability_gap.guard.replay_data import ReplayData, as_given
from stability_gap.integrations.trainer_settings import arguments_of
from stability_gap.methods.gradients import current_gradient, set_gradient, trained
from stability_gap.metrics.scores import LOSS, PERPLEXITY
from stability_gap.mitigations.base import Mitigation, MitigationContext, overrides
from stability_gap.mitigations.driver import Driver, GradientParts, Part, name_of
from stability_gap.objectives.base import Inputs
from stability_gap.utils.checks import check_float
from stability_gap.utils.streams import Stream, generator

FORMAT_VERSION = 1
NEW_TASK = 2  # For the mitigations, all that the model has learnt before is task 1.


class Remedies:
    """The guard and the mitigations of one trainer. `add_remedies` describes the arguments.

    Attributes:
        guard: The `Guard` of the current or last training, if there is a budget.
    """

    def __init__(
        self,
        mitigations: Iterable[Mitigation],
        replay: Any,
        old_share: float,
        probe: Any,
        budget: float | None,
        score: Any,
        forward: Forward | None,
    ) -> None:
        self._mitigations = list(mitigations)
        self._replay = replay
        self._old_share = check_float("old_share", old_share, 0, 1)
        self._probe = probe
        self._budget = None if budget is None else check_float("budget", budget, 0, ends=False)
        self._score = checked_score(score)
        self._forward = forward
        self.guard: Guard | None = None
        self._check()

    def _check(self) -> None:
        if (self._probe is None) != (self._budget is None):
            raise InputError("The guard needs both probe= and budget=.")
        if self._probe is None and not self._mitigations:
            raise InputError("There is no remedy. Pass mitigations=, or probe= and budget=.")
        Driver(nn.Module(), self._mitigations).require_gradients_only()
        for mitigation in self._mitigations:
            name = name_of(mitigation)
            splits_gradient = overrides(mitigation, "combine")
            if (mitigation.needs_old_examples or splits_gradient) and self._replay is None:
                raise InputError(f"{name} needs old examples. Pass them as replay=.")
            if self._probe is not None and overrides(mitigation, "edit_gradients"):
                raise InputError(
                    f"The guard and {name} do not stack: it would move what that holds."
                )

    def settings(self) -> dict[str, Any]:
        """Return what tells a training with these remedies from others, for a `GapCallback`."""
        settings: dict[str, Any] = {name_of(m): arguments_of(m) or True for m in self._mitigations}
        if self._mitigations and self._replay is not None:
            settings["old_share"] = self._old_share
        if self._budget is not None:
            steers = self._replay is not None
            settings["guard"] = {
                "budget": self._budget,
                "score": self._score.name,
                "steers": steers,
            }
        return settings

    def begin(
        self, model: nn.Module, optimizer: Any, loss: Loss, passes: int, converts: bool = False
    ) -> None:
        """Begin a training, which is one new task.

        Args:
            model: The model as the trainer has wrapped it.
            optimizer: The trainer's optimizer.
            loss: The trainer's own loss on a batch.
            passes: The number of batches that the trainer accumulates per update.
            converts: Whether the trainer changes batches on their way to the model, as `loss` does.
        """
        calls_model = self._forward is None and self._score not in (LOSS, PERPLEXITY)
        if converts and calls_model and self._budget is not None:
            raise InputError(
                "The trainer converts each batch, by a transfer hook or to its precision. Pass "
                'score="loss", or a forward= that converts the inputs of the probe too.'
            )
        self._converts = converts
        self._wrapper = replicated(model)
        self._model = unwrapped(model)
        self._loss = loss
        self._passes = passes
        self._driver = Driver(self._model, self._mitigations)
        self._driver.find_head_before_first_update()
        self._old_data = None if self._replay is None else ReplayData(self._replay)
        self._step = 0
        self._context: MitigationContext | None = None  # Of the update that is being made.
        if self._budget is not None:
            self.guard = Guard(
                model,
                optimizer,
                self._probe,
                self._budget,
                replay=self._replay,
                score=self._score,
                loss=loss,
                forward=self._forward,
            )

    def mitigate(self, scale: float) -> None:
        """Change an update's gradients, which are accumulated and averaged, but not clipped.

        They are `scale` times too long, which is a gradient scaler's factor or 1.
        """
        if not self._mitigations:
            return
        new, used = current_gradient(self._model)
        if self._context or not used:
            raise InputError("Mitigations need an optimizer that steps on one finished gradient.")
        gradients = GradientParts([Part(1.0, new / scale)], used)
        if self._old_data and self._old_share:
            share = self._old_share
            old, used_by_old = self._old_gradient(scale)
            parts = [Part(share, share * old / scale), Part(1 - share, (1 - share) * new / scale)]
            gradients = GradientParts(parts, used | used_by_old)
        total = sum((part.gradient for part in gradients.parts), torch.zeros_like(new))
        if not total.isfinite().all():  # It must reach the scaler, and no mitigation's state.
            set_gradient(self._model, scale * total, gradients.used)
            return
        for buffer in filter(torch.is_floating_point, self._model.buffers()):
            take_from_first_process(self._wrapper, buffer)  # All must compute the same gradient.
        self._context = self._driver.start_update(NEW_TASK, self._step, self._old_inputs)
        self._driver.set_gradients(gradients, self._context, scale)
        self._driver.edit_gradients(self._context)

    def end_update(self) -> None:
        """Act after the optimizer's step."""
        if self._context:
            self._driver.end_update(self._context)
            self._context = None
            self._step += 1
        if self.guard:
            self.guard.step()

    @torch.enable_grad()
    def _old_gradient(self, scale: float) -> tuple[Tensor, set[Tensor]]:
        """Return the scaled gradient of as many old batches as the update has new ones.

        It takes `backward`, since reentrant gradient checkpointing refuses `autograd.grad`.
        """
        assert self._old_data
        rank = distributed.get_rank() if self._wrapper else 0
        self._model.zero_grad()
        for number in range(self._passes):
            rng = generator(0, Stream.BATCH, self._step, number, rank)
            loss = self._loss(self._model, as_given(self._old_data.draw(rng)))
            (scale / self._passes * loss).backward()
        gradient, used = current_gradient(self._model)
        if self._wrapper:
            group = self._wrapper.process_group
            parameters = trained(self._model)
            users = gradient.new_tensor([parameter in used for parameter in parameters])
            distributed.all_reduce(gradient, group=group)
            distributed.all_reduce(users, group=group)
            gradient /= distributed.get_world_size(group)
            used = {p for p, count in zip(parameters, users.tolist(), strict=True) if count}
        return gradient, used

    def _old_inputs(self, count: int) -> Inputs:
        if self._old_data is None:
            raise InputError("A mitigation needs old examples. Pass them as replay=.")
        if self._converts:
            raise InputError(
                "A mitigation calls the model itself, but the trainer converts batches."
            )
        rng = generator(0, Stream.MITIGATION, NEW_TASK, self._step)
        batch = on_device(self._old_data.draw(rng, count), self._model)
        if batch.label_key is None:
            return batch.inputs
        return {name: value for name, value in batch.inputs.items() if isinstance(value, Tensor)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "names": self._names(),
            "step": self._step,
            "mitigations": self._driver.state_dict(),
            "guard": self.guard.state_dict() if self.guard else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint, after `begin`."""
        if state.get("format_version") != FORMAT_VERSION:
            raise InputError("The checkpoint's remedies are of a later release.")
        if state["names"] != self._names():
            raise InputError(f"The checkpoint has {state['names']}, and not {self._names()}.")
        self._step = state["step"]
        self._driver.load_state_dict(state["mitigations"])
        if self.guard:
            self.guard.load_state_dict(state["guard"])

    def _names(self) -> list[str]:
        return [*map(name_of, self._driver.mitigations), *(["Guard"] if self.guard else [])]
