"""``hf://`` addresses, against a mock of the Hub on loopback."""

import io
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_marl import IDDPG, MADDPG, CheckpointError, League, evaluate_agents, load, zoo
from sb3_marl.cli import main
from sb3_marl.imitation import Demonstrations, record_demonstrations
from sb3_marl.zoo.teams import path_of
from tests.games import Game
from tests.helpers import same_weights
from tests.processes import ForkedPython

ENV = "batched/simple_spread"
TEAM = path_of("mappo", "simple_spread")


def content_of(model):
    file = io.BytesIO()
    model.save(file)
    return file.getvalue()


def publish(hub, content, name="model.zip"):
    hub.repositories["us/team"] = {"main": {name: content}}


def test_an_address_names_a_repository_and_perhaps_a_revision_and_a_file(hub, make_model):
    first, second, third = (make_model(Game(), seed=seed) for seed in range(3))
    hub.repositories["us/team"] = {
        "main": {"model.zip": content_of(first), "runs/lr0.1.zip": content_of(second)},
        "v1.0": {"model.zip": content_of(third)},
        "refs/pr/2": {"other.zip": content_of(second)},
    }
    assert same_weights(load("hf://us/team"), first)
    assert hub.requests == [(method, "/us/team/resolve/main/model.zip") for method in ("HEAD", "GET")]
    assert same_weights(MADDPG.load("hf://us/team/runs/lr0.1", Game()), second)
    assert same_weights(load(Path("hf://us/team@v1.0")), third)
    assert same_weights(load("hf://us/team@refs/pr/2/other.zip"), second)
    assert not same_weights(first, third)
    first.set_parameters("hf://us/team@v1.0")
    assert same_weights(first, third)


@pytest.mark.parametrize("algorithm", [IDDPG])
def test_classes_with_a_load_of_their_own_and_other_files_take_addresses(hub, make_model):
    model = make_model(Game())
    record_demonstrations("random", Game(), 2).save("steps.npz")
    hub.repositories["datasets/us/steps"] = {"main": {"steps.npz": Path("steps.npz").read_bytes()}}
    files = {"model.zip": content_of(model)}
    hub.repositories["us/team"] = {"main": files | {"league.zip": path_of("league", "tictactoe").read_bytes()}}
    assert same_weights(IDDPG.load("hf://us/team"), model)
    assert League.load("hf://us/team/league").agents == zoo.load("league", "tictactoe").agents
    assert len(Demonstrations.load("hf://datasets/us/steps/steps.npz")) == 2
    with pytest.raises(ValueError, match="names no file"):
        Demonstrations.load("hf://us/team")


def test_a_model_of_sb3_takes_its_statistics_from_a_second_address(hub):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    model = PPO("MlpPolicy", env, device="cpu").learn(0)
    env.obs_rms.mean += 5
    env.save("statistics.pkl")
    files = {"model.zip": content_of(model), "vec_normalize.pkl": Path("statistics.pkl").read_bytes()}
    hub.repositories["us/team"] = {"main": files}
    with pytest.raises(CheckpointError, match="VecNormalize"):
        load("hf://us/team")
    loaded = load("hf://us/team", vec_normalize="hf://us/team/vec_normalize.pkl")
    observation = env.get_original_obs()
    expected = model.predict(env.normalize_obs(observation), deterministic=True)[0]
    assert loaded.predict(observation, deterministic=True)[0] == pytest.approx(expected)


def test_evaluation_and_the_command_line_take_an_address(hub, tmp_path, capsys):
    publish(hub, TEAM.read_bytes())
    expected = evaluate_agents(TEAM, ENV, 2, seed=0)
    assert evaluate_agents("hf://us/team", ENV, 2, seed=0).mean == expected.mean
    assert main(["eval", "hf://us/team"]) == 1
    assert "Add --env" in capsys.readouterr().err

    # A new process finds the mock by the Hub's own variables.
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "second")}
    command = ["-m", "sb3_marl", "eval", "hf://us/team", "--env", ENV, "--episodes", "2"]
    with ForkedPython(*command, cwd=tmp_path, env=dict(os.environ) | variables | {"HF_HUB_OFFLINE": "0"}) as process:
        assert str(expected) in process.stdout.read()


def test_offline_the_cache_serves(hub, monkeypatch):
    publish(hub, TEAM.read_bytes())
    load("hf://us/team")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert same_weights(load("hf://us/team"), load(TEAM))
    with pytest.raises(ConnectionError, match="not in the cache"):
        load("hf://us/other")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ("hf://team", ValueError, "Write hf://owner/name"),
        ("hf://us/typo", FileNotFoundError, "no repository us/typo.*hf auth login"),
        ("hf://us/gated", PermissionError, "Ask for access"),
        ("hf://us/team@v9", FileNotFoundError, "no revision 'v9'"),
        ("hf://us/team", FileNotFoundError, "no file 'model.zip'. Name one"),
        ("hf://us/team/../../model.zip", ValueError, "leads out"),
        ("hf://us/team/damaged", CheckpointError, "damaged"),
    ],
)
def test_errors_name_the_cause_and_the_fix(address, error, message, hub):
    publish(hub, b"no zip", "damaged.zip")
    hub.repositories["us/gated"] = None
    with pytest.raises(error, match=message):
        load(address)


def test_a_missing_client_and_saving_to_an_address_are_refused(monkeypatch, make_model):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"sb3_marl\[hub\]"):
        load("hf://us/team")
    with pytest.raises(ValueError, match="hf upload"):
        make_model(Game()).save("hf://us/team")
    assert list(Path().iterdir()) == []


def with_members(content, replacements):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            target.writestr(name, replacements.get(name) or source.read(name))
    return file.getvalue()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("entry", ["subclass", "setting", "pickle"])
def test_a_strangers_file_runs_and_imports_nothing(entry, hub, make_model, monkeypatch, tmp_path):
    Path("planted.py").write_text("import os\nos.mkdir('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    content = content_of(make_model(Game()))
    data = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("data"))
    named = {"module": "planted", "name": "Planted"}
    if entry == "subclass":
        data["subclass"] = named
    if entry == "setting":
        data["settings"]["policy_kwargs"]["activation_fn"] = {"$type": "class", **named}
    pickled = io.BytesIO()
    th.save(MakesAFolder(), pickled)
    members = {"policy.pth": pickled.getvalue()} if entry == "pickle" else {"data": json.dumps(data)}
    publish(hub, with_members(content, members))
    with pytest.raises(CheckpointError, match="never imports code|more than tensors"):
        load("hf://us/team")
    assert not Path("ran").exists()


@pytest.mark.parametrize("command", ["eval", "enjoy", "card"])
def test_a_strangers_repository_never_chooses_the_env(command, hub, monkeypatch, capsys):
    """Even if the cache has a run's record beside the file, from an earlier download of all files."""
    from huggingface_hub import hf_hub_download

    record = {"run/args.yml": f"algo: mappo\nenv: {ENV}\nseed: 0".encode(), "run/config.yml": b"{}"}
    hub.repositories["us/team"] = {"main": {"model.zip": TEAM.read_bytes(), **record}}
    for name in record:
        hf_hub_download("us/team", name)
    monkeypatch.setattr(type(load(TEAM)), "env_name", property(lambda _: ENV, lambda *_: None), raising=False)
    assert main([command, "hf://us/team"]) == 1
    assert "Add --env" in capsys.readouterr().err
