"""FeLMi (Roy et al. 2022). Inductive.

It is Label Hallucination with two additions: only base images of low entropy are distilled, and
the student also learns from the mixes of features that are hardest to classify.
FeLMi has no public code. docs/methods.md says where this is our reading of its supplement.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslcli.data.sampling.bank import ImageBank
from fslcli.engine.head import l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.teacher import entropy, kept, pseudolabel
from fslcli.methods.labelhalluc import EpisodePlan, LabelHallucination, StudentBatch, support_copies
from fslcli.settings.methods import FelmiSettings, Mixup

MIXES_PER_TRANSFER = 2**20
"""Many steps' pairs go to the device together, since each transfer makes the host wait."""


class Pairs(NamedTuple):
    rows: np.ndarray
    """[mix, 2]: the two images of a mix. The support images come first, and then the anchors."""
    shares: np.ndarray
    """[mix, 2]: how much of each it holds."""


@dataclass(frozen=True)
class Mixes:
    """Mixes that are chosen once for an episode."""

    anchors: np.ndarray
    """The base rows that take part."""
    features: Tensor
    """[source, feature]: the pretrained features of the support copies, then of the anchors."""
    shares: Tensor
    """[mix, source]: how much of each source a mix holds."""
    labels: Tensor
    """[mix, class]"""


def _partners(
    first: np.ndarray, classes: np.ndarray, pairing: str, random: np.random.Generator
) -> np.ndarray:
    """A partner for each support copy in `first`. It breaks the `pairing` only if all would."""
    order = np.argsort(classes, kind="stable")
    sizes = np.bincount(classes)
    # In the order by class: the size and start of each copy's class, and the copy's own place.
    size, start = sizes[classes[first]], (sizes.cumsum() - sizes)[classes[first]]
    place, count = order.argsort()[first], len(classes)
    if pairing == "within":
        return order[start + (place - start + 1 + random.integers(np.maximum(size - 1, 1))) % size]
    if pairing == "across":
        return order[(start + size + random.integers(np.maximum(count - size, 1))) % count]
    return order[(place + random.integers(1, max(count, 2), len(first))) % count]


def draw_pairs(
    classes: np.ndarray, anchors: int, settings: Mixup, random: np.random.Generator
) -> Pairs:
    """2 x `count` pairs of a support image with one of the `anchors`, or with another like it."""
    drawn = 2 * settings.count
    from_base = {"both": settings.count, "base": drawn, "novel": 0}[settings.kinds]
    first = random.integers(len(classes), size=drawn)
    second = _partners(first, classes, settings.pairing, random)
    share = random.beta(settings.alpha, settings.alpha, drawn)
    if from_base:
        second[:from_base] = len(classes) + random.integers(anchors, size=from_base)
        if settings.base_weight == "uniform":
            share[:from_base] = random.uniform(0, settings.base_high, from_base)
        else:
            share[:from_base] = random.beta(settings.base_alpha, settings.base_alpha, from_base)
    return Pairs(np.stack([first, second], 1), np.stack([1 - share, share], 1))


def _share_table(rows: Tensor, shares: Tensor, sources: int) -> Tensor:
    """From the fields of `Pairs` to [mix, source]."""
    return shares.new_zeros(len(rows), sources).scatter_add_(1, rows, shares)


def _hardest(logits: Tensor, count: int) -> Tensor:
    """The rows whose two highest probabilities are closest."""
    top = logits.softmax(1).topk(2).values
    return (top[:, 0] - top[:, 1]).topk(count, largest=False).indices


def choose_mixes(task: Task, repeated: np.ndarray, logits: Tensor, settings: Mixup) -> Mixes:
    """Draw mixes of the pretrained features, and keep the half that the teacher finds hardest."""
    assert task.teacher and task.base
    random = task.rng.generator("mixes")
    anchor_count = 0 if settings.kinds == "novel" else min(settings.anchors, len(logits))
    anchors = entropy(logits.T).topk(anchor_count, largest=False).indices
    copies = task.tensor(repeated)
    features = torch.cat([task.support[0, copies], task.base.features[anchors]])
    labels = torch.cat([task.one_hot[copies], logits[anchors].softmax(1)])

    pairs = draw_pairs(task.classes[repeated], anchor_count, settings, random)
    shares = _share_table(task.tensor(pairs.rows), task.tensor(pairs.shares), len(features))
    if settings.hard:
        chosen = _hardest(task.teacher((shares @ features)[None])[0], settings.count)
    else:
        chosen = task.tensor(random.permutation(len(shares))[: settings.count])
    return Mixes(anchors.cpu().numpy(), features, shares[chosen], shares[chosen] @ labels)


class Felmi(LabelHallucination):
    settings: FelmiSettings
    mixes: Mixes | None = None
    """The latest episode's, unless each step draws its own."""
    base_images: ImageBank
    """Those that its anchors are rows of."""

    def plan(self, task: Task, logits: Tensor) -> EpisodePlan:
        assert task.base and task.base.images
        mixup = self.settings.mixup
        passes = kept(entropy(logits.T), self.settings.filter, self.settings.student.base_batch)
        base_rows = np.flatnonzero(passes.cpu())
        if mixup.kinds == "none" or mixup.features == "batch":
            return EpisodePlan(base_rows)
        self.mixes = choose_mixes(task, support_copies(task, self.settings), logits, mixup)
        self.base_images = task.base.images
        anchors = self.mixes.anchors if mixup.features == "live" else base_rows[:0]
        return EpisodePlan(base_rows, anchors)

    def mix_fields(
        self, task: Task, logits: Tensor, base_rows: np.ndarray, classes: np.ndarray
    ) -> Iterable[dict[str, Tensor]]:
        if self.settings.mixup.kinds == "none":
            return super().mix_fields(task, logits, base_rows, classes)
        if not self.mixes:
            return self._pairs_by_step(task, entropy(logits.T).cpu().numpy()[base_rows], classes)
        fields = {
            "mix_sources": self.mixes.features,
            "mix_shares": self.mixes.shares,
            "mix_labels": self.mixes.labels,
        }
        return repeat(fields, len(classes))

    def _pairs_by_step(
        self, task: Task, entropies: np.ndarray, classes: np.ndarray
    ) -> Iterator[dict[str, Tensor]]:
        """Each step's pairs, as rows of its batch. The arrays are [step, image]."""
        mixup, random = self.settings.mixup, task.rng.generator("mixes")
        anchors = entropies.argsort(1, kind="stable")[:, : mixup.anchors]
        support_rows = entropies.shape[1] + np.arange(classes.shape[1])

        def pairs_of(step: int) -> Pairs:
            rows, shares = draw_pairs(classes[step], anchors.shape[1], mixup, random)
            return Pairs(np.append(support_rows, anchors[step])[rows], shares)

        steps, at_once = range(len(classes)), max(1, MIXES_PER_TRANSFER // (2 * mixup.count))
        for start in steps[::at_once]:
            arrays = zip(*map(pairs_of, steps[start : start + at_once]), strict=True)
            for rows, shares in zip(*(task.tensor(np.stack(each)) for each in arrays), strict=True):
                yield {"mix_rows": rows, "mix_shares": shares}

    def extra_loss(self, features: Tensor, logits: Tensor, batch: StudentBatch) -> Tensor | float:
        mixup = self.settings.mixup
        if mixup.kinds == "none":
            return 0.0
        if mixup.features == "batch":
            return mixup.weight * self._loss_of_pairs(logits, batch)
        return mixup.weight * self._loss_of_mixes(features[len(batch.teacher_logits) :], batch)

    def _loss_of_pairs(self, logits: Tensor, batch: StudentBatch) -> Tensor:
        """The head is linear, so mixing normalised features is the same as mixing their logits."""
        assert batch.mix_rows is not None and batch.mix_shares is not None
        mixup = self.settings.mixup
        shares = _share_table(batch.mix_rows, batch.mix_shares, len(logits))
        one_hot = torch.eye(logits.shape[1], device=logits.device)[batch.labels]
        labels = torch.cat([batch.teacher_logits.softmax(1), one_hot])
        if mixup.hard:
            shares = shares[_hardest(shares @ logits.detach(), mixup.count)]
        else:  # The pairs are random, so every second one is a random half of each kind.
            shares = shares[::2]
        return F.cross_entropy(shares @ logits, shares @ labels)

    def _loss_of_mixes(self, features: Tensor, batch: StudentBatch) -> Tensor:
        """`features` are those of the batch's support images, and then of any anchors."""
        sources, shares, labels = batch.mix_sources, batch.mix_shares, batch.mix_labels
        assert sources is not None and shares is not None and labels is not None
        if self.settings.mixup.features == "live":
            support_count = len(batch.copies)
            anchor_count = len(features) - support_count
            # A support copy that is not in this batch keeps its pretrained features.
            pretrained = sources[: len(sources) - anchor_count]
            support = pretrained.index_copy(0, batch.copies, features[:support_count])
            sources = torch.cat([support, features[support_count:]])
        return F.cross_entropy(self.head(l2_normalize(shares @ sources)), labels)

    def mixed_features(self, task: Task, tuned_support: Tensor) -> tuple[Tensor, Tensor]:
        """If each step draws its own mixes, those that are hardest for the teacher stand in."""
        assert task.teacher and task.base and task.base.images
        mixup, repeated = self.settings.mixup, support_copies(task, self.settings)
        if mixup.kinds == "none":
            return super().mixed_features(task, tuned_support)
        images = self.base_images if self.mixes else task.base.images
        mixes = self.mixes or choose_mixes(
            task, repeated, pseudolabel(task.teacher, task.base)[0].T, mixup
        )
        sources = [tuned_support[repeated]]
        if len(mixes.anchors):
            sources.append(self.embed(images.take(mixes.anchors)))
        return mixes.shares @ mixes.features, mixes.shares @ torch.cat(sources)
