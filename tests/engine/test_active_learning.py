import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from fslcli.engine import active_learning
from fslcli.engine.active_learning import BASE_WEIGHT, OWN_WEIGHT, choose, margins


def clusters(sizes, seed=0):
    random = np.random.default_rng(seed)
    centres, members = random.normal(size=(len(sizes), 64)), np.repeat(range(len(sizes)), sizes)
    return centres[members] + 0.4 * random.normal(size=(len(members), 64)), members


def test_each_choice_is_the_best_by_a_count_from_scratch():
    random = np.random.default_rng(1)
    features, labelled = random.normal(1, 1, (40, 6)), random.normal(1, 1, (3, 6))
    probabilities = random.dirichlet(np.ones(3), 40)
    weights = 1 + BASE_WEIGHT - np.diff(np.sort(probabilities))[:, -1]
    centre = normalize(features).mean(0)
    pool, known = normalize(features) - centre, normalize(labelled) - centre
    expected = []
    for _ in range(12):
        before = cosine_similarity(pool, np.vstack([known, pool[expected]])).max(1).clip(0)
        gains = {}
        for row in set(range(40)) - set(expected):
            rise = weights * (cosine_similarity(pool, pool[[row]])[:, 0] - before).clip(0)
            gains[row] = rise.sum() - (1 - OWN_WEIGHT) * rise[row]
        expected.append(max(gains, key=gains.get))
    assert choose(features, margins(probabilities), labelled, 12) == expected


@pytest.mark.parametrize("compared", [3000, 40])
def test_it_takes_one_image_of_each_unsure_group_and_no_outlier(monkeypatch, compared):
    monkeypatch.setattr(active_learning, "MAX_COMPARED", compared)
    features, group = clusters([30, 30, 30, 30, 30, 1, 1])
    margin = np.array([0.2, 0.2, 0.3, 0.2, 0.99, 0, 0])[group]
    labelled = features[group == 3][:2]
    assert sorted(group[choose(features, margin, labelled, 3)]) == [0, 1, 2]
    assert sorted(choose(features, margin, labelled, 999)) == list(range(len(features)))


def test_a_copy_of_a_chosen_image_comes_last():
    features = clusters([4, 4, 4])[0]
    chosen = choose(np.tile(features, (2, 1)), np.zeros(24), -features[:1], 12)
    assert sorted(np.mod(chosen, 12)) == list(range(12))
