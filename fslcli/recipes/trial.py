"""How long the rest of a pretraining will take, from a few steps of each kind that it has."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fslcli.engine.extraction import Extractor
from fslcli.engine.split import SplitImages
from fslcli.engine.trials import seconds_per_image, warm_up_steps
from fslcli.recipes.loop import Training
from fslcli.recipes.validation import Validation
from fslcli.runtime import timing


@dataclass
class _Stretch:
    """Steps that cost the same, and the position of the first."""

    epoch: int
    step: int
    steps: int = 0


def seconds_left(training: Training, validation: Validation | None) -> float:
    """This changes the weights, so do not train on with `training`."""
    epochs_left, device, seconds = training.epochs - training.epoch, training.runtime.device, 0.0

    def take_step(steps: Iterator[int]) -> None:
        next(steps)
        training.runtime.wait()

    for stretch in _stretches_left(training):
        step = partial(take_step, training.repeat_step(stretch.epoch, stretch.step))
        warm_up = timing.timed(step)
        each = timing.seconds_per_call(step, warm_up_steps(device) - 1)
        seconds += warm_up + each * (stretch.steps - 1)
    if validation:
        seconds += epochs_left * _validation_seconds(training, validation)
    return seconds


def _stretches_left(training: Training) -> list[_Stretch]:
    """A step's cost depends on whether it has a teacher, on its phase and on its images' size."""
    stretches: dict[tuple[bool, int, int], _Stretch] = {}
    for epoch in range(training.epoch, training.epochs):
        has_teacher, phase = epoch >= training.settings.epochs, training.phase_of(epoch).number
        steps, _ = training.shape_of(epoch)
        for step in range(training.step if epoch == training.epoch else 0, steps):
            kind = has_teacher, phase, training.size_at(epoch, step / steps)
            if kind not in stretches:
                stretches[kind] = _Stretch(epoch, step)
            stretches[kind].steps += 1
    return list(stretches.values())


def _validation_seconds(training: Training, validation: Validation) -> float:
    """Scoring the episodes counts only beside a quick backbone, and is then timed as a whole."""
    encoder, images = training.encoder.eval(), SplitImages(validation.images.numpy())
    embedding = len(images) * seconds_per_image(Extractor(encoder), images)
    if embedding > timing.MAX_TRIAL_SECONDS:
        return embedding
    return timing.timed(lambda: validation(encoder))
