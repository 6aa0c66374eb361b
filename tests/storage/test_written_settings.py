"""A run's settings come back from its folder as they were."""

import math

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sb3_marl.experiments.folders import RunFolder

LOOKALIKES = ["1e-3", "None", "08", "1_0", "1:30", "0x1F", "1,000", "no", "~", "", ".inf", "2024-01-01", "<<", "="]
TEXTS = st.sampled_from(LOOKALIKES) | st.text("01e.,-_ :#'\"\t\n\x85\xa0\N{MINUS SIGN}é→", max_size=6) | st.text()
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return RunFolder(tmp_path_factory.mktemp("run"), "env")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(value=VALUES, variant=TEXTS)
@example(value=LOOKALIKES, variant="a\N{NO-BREAK SPACE}\N{MINUS SIGN}1")
def test_the_writer_and_the_reader_agree(folder, value, variant):
    written = {"env_kwargs": {"value": value}}
    folder.describe({"algo": "maddpg", "env": "env", "seed": 0, "variant": variant}, written)
    # Comparing as text tells 1 from 1.0 and from True.
    assert repr(folder.settings()) == repr(written)
    assert folder.arguments()["variant"] == variant
    assert repr(yaml.safe_load((folder.path / "env/config.yml").read_bytes())) == repr(written)


def test_nan_comes_back_as_a_number(folder):
    folder.describe({}, {"env_kwargs": {"missing": math.nan}})
    assert math.isnan(folder.settings()["env_kwargs"]["missing"])


def test_settings_that_the_first_release_wrote_open(tmp_path):
    written = {
        "n_timesteps": 200000.0,
        "learning_rate": "lin_3e-3",
        "tau": 1e-05,
        "policy_kwargs": {"net_arch": [128, 256]},
        "env_kwargs": {"N": "4", "corner": "100,000", "title": "Größe → 1", "limit": None},
    }
    (tmp_path / "env").mkdir()
    (tmp_path / "env/config.yml").write_bytes(yaml.safe_dump(written, sort_keys=False, allow_unicode=True).encode())
    assert RunFolder(tmp_path, "env").settings() == written
