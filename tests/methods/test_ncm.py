import torch
from sklearn.neighbors import NearestCentroid

from fslcli.engine.task import Base
from fslcli.methods import ncm
from fslcli.settings.methods import NcmSettings
from tests import oracles
from tests.synthetic import make_task


def test_ncm_is_the_nearest_centroid_of_centred_unit_features():
    base = torch.randn(50, 20) + 0.5
    task = make_task(5, [3, 4, 2], 20, base=Base(base, None))
    predicted = ncm.fit(task, NcmSettings())(task.query).argmax(2)
    for support, query, ours in zip(task.support, task.query, predicted, strict=True):
        oracle = NearestCentroid().fit(
            oracles.l2_normalize((support - base.mean(0)).numpy()), task.classes
        )
        assert (
            ours.tolist()
            == oracle.predict(oracles.l2_normalize((query - base.mean(0)).numpy())).tolist()
        )
