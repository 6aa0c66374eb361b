"""IDQN, VDN and QMIX, on paper and in matrix games."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import IDQN, QMIX, VDN, make_vec_env, zoo
from tests.games import Game, clock, team
from tests.helpers import act, same_weights
from tests.helpers.buffers import sample
from tests.helpers.networks import critic_losses, first_layer, make_constant, td_targets
from tests.learner.on_paper import per_agent

PAIR = team("a", "b", action=Discrete(2))
PLAIN = {"net_arch": [], "normalize_observations": False, "normalize_rewards": False}


def with_tables(algorithm, game=None, **settings):
    """One stored step with the actions (0, 1) and rewards (1, 3).

    Online, Q_a = (1, 2) and Q_b = (4, 3). The targets have Q_a = (10, 6) and Q_b = (2, 8).
    """
    game = game or Game(PAIR, length=1, pay=lambda game, agent: {"a": 1, "b": 3}[agent])
    model = algorithm(
        "MlpPolicy", game, gamma=0.5, buffer_size=1, policy_kwargs=PLAIN, seed=0, device="cpu", **settings
    )
    model.learn(1).replay_buffer.arrays["actions"][0] = 0, 1
    for network, table in ((model.actor, [[1, 2], [4, 3]]), (model.policy.actor_target, [[10, 6], [2, 8]])):
        make_constant(first_layer(network), table)
    return model


@pytest.mark.parametrize(
    ("algorithm", "settings", "losses"),
    [
        (IDQN, {}, [(1 - (1 + 6 / 2)) ** 2, (3 - (3 + 2 / 2)) ** 2]),
        (IDQN, {"double_q": False}, [(1 - (1 + 10 / 2)) ** 2, (3 - (3 + 8 / 2)) ** 2]),
        (IDQN, {"critic_loss": "huber"}, [2.5, 0.5]),
        (VDN, {}, [(1 + 3 - (2 + (6 + 2) / 2)) ** 2 / 2] * 2),
    ],
)
def test_losses_on_paper(algorithm, settings, losses):
    model = with_tables(algorithm, **settings)
    assert per_agent(critic_losses(model, sample(model, 4))) == pytest.approx(losses)


def test_a_team_goes_on_with_its_survivors_and_ends_with_the_last():
    for stays, target in (({"a": (0, 1)}, 1 + 2 / 2), ({"a": (0, 1), "b": (0, 1)}, 1)):
        model = with_tables(VDN, Game(PAIR, stays=stays))
        assert td_targets(model, sample(model, 1)).tolist() == [[target]] * 2


def test_teams_follow_the_scope():
    game = Game(
        team("wolf_0", "wolf_1", "sheep_0", action=Discrete(2)),
        length=1,
        terminal=True,
        pay=lambda game, agent: {"wolf_0": 1, "wolf_1": 3}.get(agent, -7),
    )
    model = QMIX("MlpPolicy", game, critic_scope="role", buffer_size=1, policy_kwargs=PLAIN).learn(1)
    assert td_targets(model, sample(model, 1)).tolist() == [[2], [2], [-7]]
    with pytest.raises(ValueError, match="an agent's scope must be that of all whom it sees"):
        VDN("MlpPolicy", game, critic_scope={"wolf_0": "self"})


def test_qmix_never_lowers_the_teams_value_when_a_members_rises_and_can_read_the_state():
    model = QMIX(
        "MlpPolicy", make_vec_env("batched/simple_spread", 8), critic_scope="state", buffer_size=99, seed=0
    ).learn(64)
    observations, values = sample(model, 64).observations, (5 * th.randn(3, 64)).requires_grad_()
    mixed = model.policy.mixer(values, [], observations)
    assert th.autograd.grad(mixed[0].sum(), values)[0].min() >= 0
    assert not th.equal(mixed, model.policy.mixer(values, [], observations._replace(state=observations.state + 1)))


def test_an_unusual_state_cannot_make_the_teams_value_large():
    model = QMIX(
        "MlpPolicy", make_vec_env("batched/simple_spread", 8), critic_scope="state", buffer_size=99, seed=0
    ).learn(64)
    observations, values = sample(model, 64).observations, th.ones(3, 64)
    usual, unusual = (
        model.policy.mixer(values, [], observations._replace(state=observations.state * factor)).abs().max()
        for factor in (1, 100)
    )
    assert unusual < 2 * usual


@pytest.mark.parametrize(("algorithm", "first_move"), [(QMIX, 1), (VDN, 0)])
def test_only_qmix_finds_the_eight_in_the_two_step_game(algorithm, first_move):
    """Rashid et al.'s game: a's first move leads to a sure 7, or to a matrix whose 8 no sum of two values can show."""

    def observe(game, agent):
        return 0 if game.t != 1 else 1 + game.actions["a"]

    def pay(game, agent):
        chosen = game.history[-2][1]["a"] if game.t == 2 else None
        return 0 if chosen is None else [[0, 1], [1, 8]][game.actions["a"]][game.actions["b"]] if chosen else 7

    game = partial(Game, team("a", "b", observed=Discrete(3), action=Discrete(2)), 2, observe, pay, terminal=True)
    settings = {"learning_starts": 400, "gradient_steps": 4, "n_steps": 1, "tau": 0.3, "exploration_final_eps": 1.0}
    model = algorithm(
        "MlpPolicy",
        make_vec_env(game, 4),
        LinearSchedule(0.02, 0, 1),
        gamma=0.99,
        buffer_size=999,
        seed=0,
        policy_kwargs={"net_arch": [16]},
        **settings,
    )
    assert act(model.learn(900 if algorithm is QMIX else 640, log_interval=None), {"a": 0})["a"] == first_move
    best = model.q_values({"a": 2, "b": 2}, {"a": 1, "b": 1})["a"]
    assert best == pytest.approx(8 if algorithm is QMIX else 6.5, abs=0.4)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"exploration_fraction": 0.1, "exploration_final_eps": 0.4}, 0.8),
        ({"boltzmann_temperature": 0.5}, 1 / (1 + np.exp(-2))),
    ],
)
def test_how_often_exploration_takes_the_better_action(settings, share):
    choices = with_tables(IDQN, **settings)
    choices.act(choices.collector.observation(), np.zeros((1, choices.roster.action_size)))
    th.manual_seed(0)
    actions = choices.predict({"a": np.ones((5000, 1))})[0]["a"]
    assert actions.mean() == pytest.approx(share, abs=0.02)


def test_epsilon_falls_in_a_line_or_by_episode_and_stays_on_its_floor():
    def rates(**settings):
        model, seen = IDQN("MlpPolicy", Game(PAIR, length=2), buffer_size=9, exploration_final_eps=0.2, **settings), []
        model.learn(8, lambda _locals, _globals: seen.append(model.exploration_rate) or True)
        return seen

    assert rates(exploration_fraction=0.5) == pytest.approx([0.8, 0.6, 0.4] + [0.2] * 5)
    assert rates(exploration_decay=0.5) == pytest.approx([1, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2, 0.2])
    assert IDQN("MlpPolicy", Game(PAIR), buffer_size=9, **zoo.preset("svnerd-dqn")).exploration_decay == 0.995


def test_the_default_epsilon_follows_the_updates_and_not_the_length_of_a_call():
    model = IDQN("MlpPolicy", make_vec_env(lambda: Game(PAIR), 10), buffer_size=10, exploration_final_eps=0.25)
    model.learn(400)
    for n_updates, epsilon in ((0, 1), (500, 0.5), (1000, 1 / 3), (10**6, 0.25)):
        model.updater.n_updates = n_updates
        assert model.exploration_rate == pytest.approx(epsilon)


def test_the_default_epsilon_waits_for_rare_rewards_also_after_loading(tmp_path):
    env = Game(PAIR, length=5, pay=lambda game, agent: float(game.t == 5))
    IDQN("MlpPolicy", env, buffer_size=9).learn(125).save(tmp_path / "model")
    model = IDQN.load(tmp_path / "model")
    model.updater.n_updates = 10**6
    assert model.exploration_rate == pytest.approx(1 / (1 + 25 / 100))


@pytest.mark.parametrize(("policy_kwargs", "has_layer_norm"), [({}, True), ({"batch_norm": True}, False)])
def test_layer_norm_is_the_default_unless_batch_norm_is_asked_for(policy_kwargs, has_layer_norm, tmp_path):
    IDQN("MlpPolicy", Game(PAIR), buffer_size=9, policy_kwargs=policy_kwargs).save(tmp_path / "model")
    assert IDQN.load(tmp_path / "model").policy.layer_norm is has_layer_norm


def test_predict_explores_little_even_after_a_short_run():
    th.manual_seed(0)
    assert with_tables(IDQN).predict({"a": np.ones((5000, 1))})[0]["a"].mean() == pytest.approx(0.975, abs=0.01)


def test_the_target_interval_counts_timesteps():
    settings = {"target_update_interval": 10, "learning_starts": 0, "gradient_steps": 1, "buffer_size": 99}
    model = IDQN("MlpPolicy", make_vec_env(partial(Game, PAIR, observe=clock), 2), batch_size=4, **settings)
    caught_up = [
        same_weights(
            model.learn(2, reset_num_timesteps=False).actor.state_dict(), model.policy.actor_target.state_dict()
        )
        for _ in range(10)
    ]
    assert np.flatnonzero(caught_up).tolist() == [4, 9]


@pytest.mark.parametrize("name", ["exploration_final_eps", "exploration_fraction", "exploration_decay"])
def test_a_chance_of_random_actions_is_refused_beside_a_temperature(name):
    with pytest.raises(ValueError, match=f"{name} would have no effect.*boltzmann_temperature to None"):
        IDQN("MlpPolicy", "CartPole-v1", boltzmann_temperature=0.1, **{name: 0.5})
