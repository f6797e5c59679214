"""Losses that pretraining and adaptation share."""

import torch.nn.functional as F
from torch import Tensor


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 x KL(teacher || student) of logits [sample, class], as a mean over the samples."""
    soft_student, soft_teacher = (
        (logits / temperature).log_softmax(1) for logits in (student, teacher)
    )
    return temperature**2 * F.kl_div(
        soft_student, soft_teacher, reduction="batchmean", log_target=True
    )


def firth_loss(logits: Tensor, labels: Tensor, strength: float) -> Tensor:
    """Cross-entropy - (lambda / C) x sum_k log p_k, as a mean over the samples."""
    log_probabilities = logits.log_softmax(1)
    return F.nll_loss(log_probabilities, labels) - strength * log_probabilities.mean()
