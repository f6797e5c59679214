import tomllib

from hypothesis import given
from hypothesis import strategies as st

from fslcli.settings.base import as_toml, build, values_of
from fslcli.settings.methods import FelmiSettings


@given(
    st.floats(1e-9, 1e9), st.integers(2, 160), st.booleans(), st.sampled_from(["across", "within"])
)
def test_settings_survive_text_and_toml(rate, way, hard, pairing):
    values = {"student.lr": rate, "episode.way": way, "mixup.hard": hard, "mixup.pairing": pairing}
    settings = build(FelmiSettings, {key: str(value) for key, value in values.items()})
    assert values.items() <= values_of(settings).items()
    assert build(FelmiSettings, tomllib.loads(as_toml(settings))) == settings
