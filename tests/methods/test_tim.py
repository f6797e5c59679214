import torch

from fslcli.methods import tim
from fslcli.settings.methods import TimSettings
from tests import oracles
from tests.synthetic import make_task


def test_tim_takes_autograds_steps():
    task, settings = make_task(3, [2] * 4, 16), TimSettings(steps=60, lr=0.003)
    logits = tim.fit(task, settings)(task.query)
    for support, query, ours in zip(task.support, task.query, logits, strict=True):
        torch.testing.assert_close(
            ours,
            oracles.tim(support, torch.tensor(task.classes), query, settings),
            atol=5e-3,
            rtol=0,
        )
