"""What a model has learned outlasts ``load`` and ``save``, whoever has added it."""

import json
import random
import zipfile
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_marl import IDQN, IPPO, MADDPG, MASAC, load, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.storage import archive
from tests.games import Game, clock, team
from tests.helpers import rewrite, same_weights
from tests.runs.small import build, discriminators_of, saved, spread


class Curious(MADDPG):
    """It trains a network of its own, and keeps all kinds of things beside it."""

    def __init__(self, policy, env, width=80, **settings):
        super().__init__(policy, env, **settings)
        self.parts = {"bonus": th.nn.Linear(1, width), "squash": th.tanh}
        self.scale = th.ones(1, requires_grad=True)
        self.adam = th.optim.Adam([self.scale, *self.parts["bonus"].parameters()], 0.1)
        self.decay = th.optim.lr_scheduler.StepLR(self.adam, 1, 0.5)
        self.counts = th.zeros(2, dtype=th.bfloat16)
        self.noise = np.random.default_rng()
        self.moments = RunningMeanStd()
        self.losses = deque(maxlen=2)
        self.same_actor = self.policy.actor

    def train(self, *args, **kwargs):
        drawn = self.noise.normal(size=(3, 1))
        self.moments.update(drawn[:, 0])
        loss = self.scale * self.parts["squash"](self.parts["bonus"](th.tensor(drawn).float())).sum()
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.decay.step()
        self.counts += 1
        self.losses.append(loss.detach())
        self.latest = loss.detach()
        super().train(*args, **kwargs)

    def all_added(self):
        statistics = [self.moments.mean, self.moments.count, self.decay.last_epoch]
        return [self.parts["bonus"].weight, self.scale, self.counts, list(self.losses), self.latest, statistics]


def test_a_subclass_goes_on_with_all_that_it_has_added():
    model = build(Curious, spread()).learn(30)
    loaded = load(saved(model), spread(), device="cpu")
    assert loaded.same_actor is loaded.policy.actor
    th.testing.assert_close(loaded.all_added(), model.all_added(), rtol=0, atol=0)
    th.testing.assert_close(loaded.learn(20).all_added(), model.learn(20).all_added(), rtol=0, atol=0)
    assert not load(saved(model, exclude=["counts"])).counts.any()


class Taught(MADDPG):
    def __init__(self, policy, env, teacher=None, weights=(1.0, 1.0), width=2, **settings):
        super().__init__(policy, env, **settings)
        self.guide = teacher
        self.chain = th.nn.Sequential(teacher or th.nn.Identity(), th.nn.Linear(1, 1))
        self.parts = {"weights": th.tensor(weights), "target": th.nn.Linear(1, 1)}
        self.first_weight = weights[0]
        self.head = th.nn.Linear(width, 1)
        self.adam = th.optim.Adam(self.head.parameters())

    def practise(self):
        self.head(th.ones(self.head.in_features)).sum().backward()
        self.adam.step()
        self.first_weight /= 2
        return self


def test_what_follows_from_a_new_argument_is_built_from_it_and_the_rest_comes_back():
    model = build(Taught, Game()).practise()
    reweighted = load(saved(model), weights=(5.0, 5.0))
    assert (reweighted.parts["weights"].tolist(), reweighted.first_weight) == ([5, 5], 5)
    assert reweighted.parts["target"].weight.equal(model.parts["target"].weight)
    assert reweighted.head.weight.equal(model.head.weight)
    assert reweighted.adam.state
    widened = load(saved(model), width=3)
    assert widened.first_weight == 0.5
    assert widened.practise().head.in_features == 3


@pytest.mark.filterwarnings("ignore:A checkpoint holds no code")
def test_an_object_that_is_passed_to_load_keeps_its_weights():
    old, new = th.nn.Linear(1, 1), th.nn.Linear(1, 1)
    weight = new.weight.item()
    model = build(Taught, Game(), teacher=old)
    loaded = load(saved(model), custom_objects={"teacher": new})
    assert loaded.guide is loaded.chain[0] is new
    assert new.weight.item() == weight
    assert loaded.chain[1].weight.equal(model.chain[1].weight)
    th.nn.init.constant_(old.weight, 7)
    with pytest.warns(UserWarning, match="Training had changed the weights"):
        load(saved(model), custom_objects={"teacher": new})
    assert new.weight.item() == weight


class Keeper(IPPO):
    def __init__(self, policy, env, **settings):
        super().__init__(policy, env, **settings)
        self.heads = OrderedDict(b=th.nn.Linear(1, 1), a=th.nn.LazyLinear(1))
        self.visits = defaultdict(int)
        self.generators = [np.random.RandomState(0), random.Random(0)]
        self.by_agent = th.zeros(len(self.agents))

    def draw(self):
        self.visits["draws"] += 1
        return [generator.random() for generator in self.generators], self.heads["a"](th.ones(2)).item()


@pytest.mark.parametrize("n_agents", [3, 4])
def test_containers_and_generators_come_back_also_for_another_team_size(n_agents):
    def make_env(count):
        return make_vec_env("batched/simple_spread", env_kwargs={"N": count, "entity_observations": True})

    model = build(Keeper, make_env(3), "EntityPolicy", policy_groups="shared", policy_kwargs={})
    model.draw()
    loaded = load(saved(model), make_env(n_agents))
    assert list(loaded.heads) == ["b", "a"]
    assert loaded.draw() == model.draw()
    assert (loaded.visits["draws"], loaded.visits["others"], len(loaded.by_agent)) == (2, 0, n_agents)


def test_a_parent_that_opens_a_subclasss_file_saves_it_whole(monkeypatch):
    model = build(Curious, spread(), width=70).learn(30)
    file = saved(model)
    with monkeypatch.context() as hidden:
        for module in ("classes", "unopened"):
            hidden.setattr(f"sb3_marl.training.subclasses.{module}.find_subclass", lambda *_: None)
        with pytest.warns(UserWarning, match="opens as a plain MADDPG"):
            file = saved(MADDPG.load(file))
        assert type(load(file)) is MADDPG
        file = saved(load(file))
    th.testing.assert_close(load(file, device="cpu").all_added(), model.all_added(), rtol=0, atol=0)


class Late(MADDPG):
    def build_networks(self):
        super().build_networks()
        self.bonus = th.nn.Linear(1, 1)


def test_a_module_of_build_networks_comes_back_when_the_actors_train_again():
    model = build(Late, Game())
    actors = load(saved(load(saved(model, exclude=["critic"]))), Game())
    assert actors.learn(1).bonus.weight.equal(model.bonus.weight)


def test_what_is_assigned_to_a_plain_model_is_kept_and_a_module_that_nothing_builds_is_named():
    model = build(MADDPG, Game())
    model.level, model.visits, model.probe = 3, th.arange(2), th.nn.Linear(1, 1)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"\['probe'\], which MADDPG has not built"):
            model = load(saved(model))
    assert (model.level, model.visits.tolist()) == (3, [0, 1])


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_none_of_the_librarys_own_parts_pass_for_a_subclasss(algorithm):
    model = build(type("Plain", (algorithm,), {}), spread()).learn(20)
    with zipfile.ZipFile(saved(model)) as file:
        data = json.loads(file.read("data"))
    assert data["attributes"] == data["first_checksums"] == {}


def test_a_files_states_cannot_replace_a_method_or_a_part(tmp_path):
    states = {name: {"kind": "list", "items": []} for name in ("predict", "updater", "policy", "gamma", "note")}
    loaded = load(rewrite(saved(build(MADDPG, Game())), tmp_path / "model.zip", {"attributes": states}))
    assert [name for name in states if getattr(loaded, name) == []] == ["note"]


def test_a_file_that_could_not_be_loaded_is_not_written(tmp_path, monkeypatch):
    model = build(MADDPG, Game())
    model.save(tmp_path / "model")
    model.history = [th.zeros(99)] * 200
    monkeypatch.setattr(archive, "MAX_MEMBERS", 200)
    with pytest.raises(ValueError, match="could not be loaded.*exclude"):
        model.save(tmp_path / "model")
    assert not hasattr(load(tmp_path / "model"), "history")


def test_a_learned_reward_outlasts_envs_without_its_wrapper():
    demos = record_demonstrations("random", spread(), 2, seed=0)

    def imitating():
        return GAILRewardWrapper(spread(), demos, discriminators="whole", batch_size=8, net_arch=[8], cloning_steps=2)

    model = build(IPPO, imitating()).learn(32)
    learned = discriminators_of(model)
    loaded = load(saved(model), spread())
    model.set_env(spread())
    for plain in (loaded, model):
        resumed = discriminators_of(load(saved(plain.learn(2)), imitating()))
        assert resumed["n_steps"] == learned["n_steps"] > 0
        np.testing.assert_equal(resumed, learned)


def crowd():
    """So few of its agents are present at a time that a shared model packs them."""
    agents = [f"agent_{number}" for number in range(64)]
    stays = {agent: (number // 2, number // 2 + 1) for number, agent in enumerate(agents)}
    return Game(team(*agents, action=spaces.Discrete(2)), 32, clock, lambda game, _: 9.0 * game.t, stays=stays)


@pytest.mark.parametrize(
    ("algorithm", "make_env", "settings"),
    [(MADDPG, spread, {}), (MASAC, spread, {"critic_scope": "state"}), (IDQN, crowd, {"policy_groups": "shared"})],
)
def test_a_new_model_learns_from_a_loaded_buffer_as_its_collector_would(tmp_path, algorithm, make_env, settings):
    collector, new = (build(algorithm, make_env(), learning_starts=99, **settings) for _ in range(2))
    collector.learn(36).save_replay_buffer(tmp_path / "buffer")
    assert (collector.replay_buffer.roster is collector.roster) == (make_env is spread)
    # A model that has seen these steps does not count them twice.
    resumed = load(saved(collector), device="cpu")
    for model in (new, resumed):
        model.load_replay_buffer(tmp_path / "buffer")
    assert same_weights(resumed, collector)
    new.rng.bit_generator.state = collector.rng.bit_generator.state
    new.generator.set_state(collector.generator.get_state())
    for model in (collector, new):
        model.train(2, batch_size=8)
    th.testing.assert_close(new.policy.state_dict(), collector.policy.state_dict())
