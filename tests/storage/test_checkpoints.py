"""Saving and loading, and what can go wrong with a file."""

import errno
import io
import os
import signal

import numpy as np
import pytest

import sb3_marl
from sb3_marl import CheckpointError
from sb3_marl.algorithms import ALGORITHMS
from tests.families import each_base
from tests.games import UNIT, Game, clock, team
from tests.helpers import ONE, act, rewrite, same_weights, weights


@pytest.fixture
def model(make_model):
    return make_model(Game(observe=clock)).learn(20)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model.zip"


@each_base
def test_a_loaded_model_predicts_without_an_env_or_a_buffer(model, algorithm, saved):
    for loaded in (algorithm.load(saved), sb3_marl.load(saved)):
        assert type(loaded) is algorithm
        assert getattr(loaded, model.extras[0]) is None
        assert same_weights(loaded, model)
        np.testing.assert_equal(act(loaded, {"a": ONE * 3}), act(model, {"a": ONE * 3}))
    with pytest.raises(ValueError, match="no env to learn from.*set_env"):
        loaded.learn(1)


@each_base
def test_actors_alone_act_the_same_and_can_train_again(model, algorithm, saved, tmp_path):
    model.save(tmp_path / "actors", exclude=["critic"])
    loaded = algorithm.load(tmp_path / "actors")
    assert not any("critic" in name or "target" in name for name in weights(loaded))
    np.testing.assert_equal(act(loaded, {"a": ONE * 3}), act(model, {"a": ONE * 3}))
    loaded.set_env(Game())
    assert loaded.learn(20).updater.n_updates > 0


def test_takes_any_spelling_of_a_path(model, algorithm, tmp_path):
    for name in ("plain", "named.zip", "lr0.001", "v1.2/é modèle"):
        stem = str(tmp_path / name).removesuffix(".zip")
        model.save(str(tmp_path / name))
        assert os.path.isfile(f"{stem}.zip")
        for path in (stem, f"{stem}.zip", tmp_path / name):
            assert same_weights(algorithm.load(path), model)
    with open(tmp_path / "open", "wb") as file:
        model.save(file)
    with open(tmp_path / "open", "rb") as file:
        assert same_weights(sb3_marl.load(file), model)
    model.save(memory := io.BytesIO())
    assert same_weights(algorithm.load(memory), model)


def test_a_full_disk_leaves_the_previous_file(model, saved, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        model.learn(5).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_while_saving_leaves_the_previous_file(model, saved):
    before = saved.read_bytes()
    if (child := os.fork()) == 0:
        sb3_marl.storage.archive.th.save = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        model.save(saved)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert saved.read_bytes() == before
    assert len(list(saved.parent.iterdir())) == 2
    model.save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_a_bad_file_is_refused_with_its_cause(algorithm, saved, tmp_path):
    (tmp_path / "cut.zip").write_bytes(saved.read_bytes()[:-200])
    other = next(candidate for candidate in ALGORITHMS.values() if candidate is not algorithm)
    newer = rewrite(saved, tmp_path / "newer.zip", data={"format_version": 99})
    swollen = rewrite(saved, tmp_path / "swollen.zip", claimed_sizes={"policy.pth": 2**31})
    for loader, path, message in [
        (algorithm, tmp_path / "cut.zip", "cut.zip: .*it is damaged"),
        (other, saved, f"holds a {algorithm.__name__} model.*Use {algorithm.__name__}.load"),
        (algorithm, newer, "format version 99.*Upgrade sb3_marl"),
        (algorithm, swollen, "members unpack to 2.1 GB, past the limit"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            loader.load(path)
    with pytest.raises(FileNotFoundError, match="no checkpoint at .*missing.zip"):
        algorithm.load(tmp_path / "missing")


def test_an_env_with_other_agents_is_refused(algorithm, saved):
    with pytest.raises(ValueError, match="its agents are 'a', 'c', where the model's are 'a', 'b'"):
        algorithm.load(saved, Game(team("a", "c")))
    with pytest.raises(ValueError, match="agent 'b' has the observation space"):
        algorithm.load(saved, Game(team("a") | team("b", observed=UNIT)))


@each_base
def test_parameters_move_between_models_whole_or_not_at_all(model, make_model, saved):
    for source in (model.get_parameters(), saved):
        other = make_model(Game(), seed=1)
        other.set_parameters(source)
        assert same_weights(other, model)
    wider = make_model(Game(), policy_kwargs={"net_arch": [16, 32]})
    before = weights(wider)
    with pytest.raises(ValueError, match="do not fit this model.*has shape"):
        wider.set_parameters(saved)
    assert same_weights(wider, before)


def test_a_replay_buffer_is_saved_whole_and_only_fits_its_env(model, make_model, tmp_path):
    model.save_replay_buffer(tmp_path / "buffer")
    other = make_model(Game())
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer.size() == 20
    np.testing.assert_equal(other.replay_buffer.arrays, model.replay_buffer.arrays)
    with pytest.raises(CheckpointError, match="from another env: its agents are"):
        make_model(Game(team("a"))).load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(CheckpointError, match=r"holds 20 steps, more than buffer_size=10\. Raise"):
        make_model(Game(), buffer_size=10).load_replay_buffer(tmp_path / "buffer")
