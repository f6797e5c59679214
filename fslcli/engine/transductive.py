"""What a transductive method returns when it labels the queries directly, without a head."""

from dataclasses import dataclass

from torch import Tensor

from fslcli.engine.samples import Samples


@dataclass(frozen=True)
class QueryScores:
    logits: Tensor
    """[episode, query, class], for the queries of the task that was fitted."""

    def scores(self, queries: Samples) -> Tensor:
        return self.logits
