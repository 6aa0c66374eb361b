"""A user's subclass of an algorithm: its signature, its checkpoints, its copies, and SB3's hooks."""

import copy
import inspect
import io

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_marl import IDQN, MADDPG, MAPPO, MATD3, CheckpointError, load, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner
from tests.games import THREE_LEVELS, Game, team
from tests.helpers import ONE, rewrite, same_weights, weights

SMALL = {"buffer_size": 99, "learning_starts": 8, "batch_size": 8, "seed": 0}


class Bonus(MADDPG):
    def __init__(self, policy, env, bonus=1, *, hidden=0, **kwargs):
        self.twice = 2 * bonus
        super().__init__(policy, env, gamma=0.5, **kwargs)
        self._hidden = hidden
        self.horizon = 1 / (1 - self.tau)
        self.n_trainings = 0

    def train(self, *args, **kwargs):
        self.n_trainings += 1
        super().train(*args, **kwargs)


def saved(model):
    model.save(file := io.BytesIO())
    return file


@pytest.mark.parametrize("loader", [load, Bonus.load, MADDPG.load])
def test_a_subclass_loads_as_itself(loader):
    model = Bonus("MlpPolicy", Game(), 5, hidden=7, tau=0.75, **SMALL).learn(16)
    loaded = loader(saved(model))
    assert type(loaded) is Bonus
    assert (loaded.twice, loaded._hidden, loaded.horizon, loaded.gamma, loaded.n_trainings) == (10, 7, 4, 0.5, 2)
    assert same_weights(loaded, model)


def test_what_is_derived_follows_an_argument_that_load_changes():
    loaded = load(saved(Bonus("MlpPolicy", Game(), 5, **SMALL)), bonus=3, tau=0.5, gamma=0.25)
    assert (loaded.twice, loaded.horizon, loaded.gamma) == (6, 2, 0.25)


def test_a_class_that_is_not_imported_is_named(tmp_path):
    subclass = {"module": "elsewhere", "name": "Unknown", "given_settings": [], "attributes": {}}
    file = rewrite(saved(Bonus("MlpPolicy", Game(), **SMALL)), tmp_path / "model.zip", {"subclass": subclass})
    with pytest.raises(CheckpointError, match="class elsewhere.Unknown.*Import that class"):
        load(file)
    with pytest.warns(UserWarning, match="opens as a plain MADDPG.*elsewhere.Unknown"):
        assert type(MADDPG.load(file)) is MADDPG


def test_a_file_cannot_replace_a_method_or_a_part(tmp_path):
    attributes = {"predict": 1, "updater": 2, "policy": 3, "note": 4}
    data = {"attributes": {name: {"kind": "value", "value": value} for name, value in attributes.items()}}
    loaded = load(rewrite(saved(Bonus("MlpPolicy", Game(), **SMALL)), tmp_path / "model.zip", data))
    assert (loaded.note, loaded.updater.n_updates, list(loaded.predict({"a": ONE})[0])) == (4, 0, ["a"])


def test_a_subclass_may_follow_sb3s_way_of_building():
    class Late(MAPPO):
        def __init__(self, policy, env, width, _init_setup_model=True):
            super().__init__(policy, env, policy_kwargs={"net_arch": [width]}, n_steps=4, _init_setup_model=False)
            if _init_setup_model:
                self._setup_model()

    model = Late("MlpPolicy", Game(), 3).learn(4)
    assert same_weights(load(saved(model)), model)


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_signatures_list_every_argument(algorithm):
    parameters = inspect.signature(algorithm).parameters
    assert list(parameters)[:3] == ["policy", "env", "learning_rate"]
    assert not any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values())
    assert parameters["gamma"].default == algorithm("MlpPolicy", None, _init_setup_model=False).gamma
    assert ":param gamma: The discount" in algorithm.__init__.__doc__


def test_a_signature_shows_a_subclasss_own_defaults():
    assert inspect.signature(MATD3).parameters["policy_delay"].default == 2
    assert list(inspect.signature(Bonus).parameters)[:5] == ["policy", "env", "bonus", "hidden", "learning_rate"]


def test_overriding_a_hook_that_is_never_called_is_reported():
    with pytest.warns(UserWarning, match="Mine._store_transition .* never calls"):

        class Mine(MADDPG):
            def _store_transition(self, *args):
                pass


def test_forward_hooks_fire():
    model = MADDPG("MlpPolicy", Game(), **SMALL)
    called = set()
    for name, network in (("actor", model.actor), ("critic", model.critic[0])):
        network.register_forward_hook(lambda *_, name=name: called.add(name))
    model.learn(12)
    assert called == {"actor", "critic"}


def small(algorithm, env):
    own = {"n_steps": 4, "batch_size": 8, "seed": 0} if issubclass(algorithm, OnPolicyLearner) else SMALL
    return algorithm("MlpPolicy", env, **own)


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_a_deep_copy_goes_on_alone_as_the_original_would(algorithm):
    model = small(algorithm, make_vec_env("batched/simple_spread", 2, env_kwargs={"max_cycles": 3})).learn(20)
    before = weights(model)
    twin = copy.deepcopy(model).learn(12, reset_num_timesteps=False)
    assert same_weights(model, before)
    assert not same_weights(twin, before)
    assert same_weights(model.learn(12, reset_num_timesteps=False), twin)


def test_copies_that_share_an_env_never_continue_each_others_episodes():
    game = Game(length=9)
    model = MADDPG("MlpPolicy", game, **SMALL).learn(2)
    twin = copy.deepcopy(model)
    for run in (model, twin, model):
        run.learn(2, reset_num_timesteps=False)
    assert [t for t, _ in game.history] == [0, 1, 2, 3, 0, 1, 0, 1]


def test_repr_shows_agents_groups_and_sizes():
    model = MADDPG("MlpPolicy", Game(team("a", "b", "c")), policy_groups={"pair": ["a", "b"]}, **SMALL)
    lines = [line.split() for line in repr(model).splitlines()]
    assert lines[0][:3] == ["MADDPG", "with", "MlpPolicy,"]
    assert lines[3:5] == [
        ["a,", "b", "Box(1,)", "Box(1,)", "0", "0", "3", "agents"],
        ["c", "Box(1,)", "Box(1,)", "1", "1", "3", "agents"],
    ]
    assert lines[5][:3] == ["Weights:", "actor", f"{2 * (2 * 64 + 65 * 64 + 65):,},"]


@pytest.mark.parametrize(
    ("first", "change", "tau"),
    [
        ({}, {"target_update_interval": 1000}, 1.0),
        ({"tau": 0.3}, {"target_update_interval": 1000}, 0.3),
        ({"target_update_interval": 1000}, {"target_update_interval": None}, 0.05),
    ],
)
def test_load_picks_tau_as_the_constructor_does(first, change, tau):
    env = Game(team("a", action=THREE_LEVELS))
    assert IDQN("MlpPolicy", env, **SMALL, **first | change).tau == tau
    assert IDQN.load(saved(IDQN("MlpPolicy", env, **SMALL, **first)), **change).tau == tau


class Watching(BaseCallback):
    def __init__(self, edit=lambda names: None):
        super().__init__()
        self.edit = edit
        self.seen = []

    def _on_step(self):
        self.edit(self.locals)
        self.seen.append(dict(self.locals))
        return True


@pytest.mark.filterwarnings("error")
def test_callbacks_find_sb3s_locals():
    off_policy, watching = MADDPG("MlpPolicy", Game(), train_freq=2, **SMALL), Watching()
    off_policy.learn(3, [watching])
    assert watching.seen[0]["env"] is off_policy.env
    assert watching.seen[0]["replay_buffer"] is off_policy.replay_buffer
    assert [names["num_collected_steps"] for names in watching.seen] == [1, 2, 1]
    assert watching.seen[0]["log_interval"] == 4

    on_policy, watching = MAPPO("MlpPolicy", Game(), n_steps=2), Watching()
    on_policy.learn(3, watching)
    assert watching.seen[0]["rollout_buffer"] is on_policy.rollout_buffer
    assert [(names["n_steps"], names["n_rollout_steps"]) for names in watching.seen] == [(0, 2), (1, 2), (0, 2)]


@pytest.mark.parametrize("progress_bar", [False, True])
def test_a_batched_task_gives_callbacks_a_list_of_infos(progress_bar):
    watching = Watching()
    env = make_vec_env("batched/simple_spread", 2, env_kwargs={"max_cycles": 2})
    MAPPO("MlpPolicy", env, n_steps=2).learn(4, watching, progress_bar=progress_bar)
    running, ended = (names["infos"] for names in watching.seen)
    assert type(running) is type(ended) is list
    assert ["episode" in info for info in running + ended] == [False, False, True, True]
    assert ended[1]["episode"]["l"] == 2
    assert "terminal_observation" in ended[1]


@pytest.mark.parametrize("algorithm", [MADDPG, MAPPO])
@pytest.mark.parametrize(
    "edit",
    [
        lambda names: names["rewards"].fill(9),
        lambda names: names.update(rewards=np.zeros(1)),
        lambda names: names["infos"][0]["agent_rewards"].fill(9),
    ],
)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_an_edit_of_the_rewards_is_refused(algorithm, edit, in_a_list):
    with pytest.raises(ValueError, match="changed the rewards.*agent_rewards"):
        small(algorithm, Game()).learn(4, [Watching(edit)] if in_a_list else Watching(edit))
