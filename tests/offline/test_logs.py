"""Logs become the right transitions, stay beside a replay buffer, and fit the env that they came from."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import EvalCallback

from sb3_marl import MADDPG, MAPPO, QMIX, ImplicitQLearning, evaluate_agents, load, make_vec_env
from sb3_marl.buffers.transitions import RNN_STATES
from sb3_marl.imitation import Demonstrations, Trajectory, behavior_cloning, record_demonstrations
from sb3_marl.training import logged_steps, replay_files
from tests.games import LINE, UNIT, Game, Timetable, clock, team
from tests.helpers.buffers import batches, logged

SMALL = {"gamma": 0.5, "batch_size": 8, "seed": 0, "device": "cpu", "learning_starts": 4}


def steps_at(times, terminated=False, **extras):
    """An agent that observes the time, and earns the time plus 1."""
    times = np.array(times)
    ends = terminated & (times == times[-1])
    return Trajectory(
        times[:, None] * 1.0, times[:, None] / 10, rewards=times + 1, steps=times, terminated=ends, **extras
    )


def transitions(model, agent=0, n_steps=1):
    """One agent's that count: the time, the reward, the discount and, unless that is 0, the next time."""
    batch = logged(model, n_steps)
    now, following = (part.vectors[0][agent, 0] for part in (batch.observations, batch.next_observations))
    columns = th.stack([now, batch.rewards[agent], batch.discounts[agent], following * (batch.discounts[agent] > 0)])
    return columns.T[batch.observations.counted[agent] > 0].tolist()


def model_of(*episodes, algorithm=MADDPG, **settings):
    return algorithm("MlpPolicy", Demonstrations(episodes, action_space=UNIT), **SMALL | settings)


def test_a_last_row_that_does_not_terminate_only_supplies_the_next_observation():
    model = model_of({"a": steps_at([0, 1, 2])}, {"a": steps_at([0, 1], terminated=True)})
    assert transitions(model) == [[0, 1, 0.5, 1], [1, 2, 0.5, 2], [0, 1, 0.5, 1], [1, 2, 0, 0]]
    assert transitions(model, n_steps=3) == [[0, 2, 0.25, 2], [1, 2, 0.5, 2], [0, 2, 0, 0], [1, 2, 0, 0]]
    assert model.replay_buffer.size() == 4


def test_an_episode_without_flags_does_not_erase_the_terminations_of_others(tmp_path):
    unmarked = Trajectory([[5.0], [6.0]], [[0.0], [0.0]], rewards=[0, 0])
    Demonstrations([{"a": unmarked}, {"a": steps_at([1], terminated=True)}]).save(tmp_path / "logs")
    episodes = Demonstrations.load(tmp_path / "logs").episodes
    assert episodes[0]["a"].terminated is None
    assert transitions(model_of(*episodes)) == [[5, 0, 0.5, 6], [1, 2, 0, 0]]


def test_a_final_observation_is_bootstrapped_from():
    model = model_of({"a": steps_at([0, 1], final_observation=[7])}, {"a": steps_at([3, 4])})
    assert transitions(model, n_steps=3) == [[0, 2, 0.25, 7], [1, 2, 0.5, 7], [3, 4, 0.5, 4]]


def test_an_agent_that_is_missing_waits_and_one_whose_rows_stop_is_not_taken_for_dead():
    model = model_of({"a": steps_at([0, 2]), "b": steps_at([1, 3, 4], terminated=True)})
    assert transitions(model, agent=0) == [[0, 1, 0.25, 2]]
    assert transitions(model, agent=1) == [[1, 2, 0.25, 3], [3, 4, 0.5, 4], [4, 5, 0, 0]]


def test_recording_keeps_each_reward_with_the_action_before_it():
    logs = record_demonstrations("random", Timetable(["a", "b", "b", "a"], deaths={"b": 3}), 1)
    a, b = logs.episodes[0].values()
    assert (a.rewards.tolist(), a.steps.tolist()) == ([1 + 2 + 3, 4], [0, 3])
    assert (b.rewards.tolist(), b.steps.tolist(), b.terminated.tolist()) == ([1 + 2, 3 + 4], [1, 2], [False, True])
    timed_out = record_demonstrations("random", Game(observe=clock, length=3), 1).episodes[0]["a"]
    assert timed_out.final_observation.tolist() == [3]


@pytest.fixture
def logs():
    """Their observations, which are all -5, tell them from the steps of ``Game``."""
    return record_demonstrations("random", Game(observe=lambda *_: np.float32([-5]), pay=lambda *_: 2.0), 4, seed=0)


def share_of_logged(model):
    drawn = batches(model, 200, 4)
    assert all(batch.is_logged == (batch.observations.vectors[0].max() < 0) for batch in drawn)
    return np.mean([batch.is_logged for batch in drawn])


def test_half_of_the_batches_stay_logged_online_and_after_loading(logs, tmp_path):
    model = ImplicitQLearning("MlpPolicy", logs, buffer_size=10, **SMALL).learn_offline(2)
    model.set_env(Game())
    model.learn(30)
    assert model.replay_buffer.size() == 20 + 10
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "steps")
    fresh = ImplicitQLearning("MlpPolicy", Game(), **SMALL)
    fresh.load_replay_buffer(tmp_path / "steps")
    in_other_env = load(tmp_path / "model", Game(length=7)).learn(10)
    for each in (model, load(tmp_path / "model", Game()), fresh, in_other_env):
        assert 0.35 < share_of_logged(each) < 0.65


def test_a_saved_buffer_without_logs_leaves_them_in_place(logs, tmp_path):
    MADDPG("MlpPolicy", Game(), **SMALL).learn(3).save_replay_buffer(tmp_path / "steps")
    model = MADDPG("MlpPolicy", logs, **SMALL)
    model.load_replay_buffer(tmp_path / "steps")
    assert model.replay_buffer.size() == 20 + 3


def test_a_vec_envs_arrays_are_only_read_where_the_agents_order_is_known(logs):
    model = MADDPG("MlpPolicy", logs, **SMALL)
    reordered = make_vec_env(lambda: Game(team("b", "a")))
    with pytest.raises(ValueError, match="another order.*set_env"):
        model.predict(reordered.reset())
    model.set_env(reordered)
    with pytest.raises(ValueError, match="another order.*get_env"):
        model.predict(reordered.reset())
    assert model.predict(model.get_env().reset())[0].shape == (1, 2)
    model.set_env(Game())
    assert model.predict(model.env.reset())[0].shape == (1, 2)


def test_a_checkpoint_goes_on_offline_as_if_unbroken(logs, tmp_path):
    model = ImplicitQLearning("MlpPolicy", logs, **SMALL).learn_offline(3)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", device="cpu").learn_offline(3)
    th.testing.assert_close(loaded.get_parameters()["policy"], model.learn_offline(3).get_parameters()["policy"])


@pytest.mark.parametrize(("settings", "share"), [({}, 0.25), ({"learning_rate": 1e-3}, 1.0)])
def test_online_the_actors_default_rate_rises_from_zero(logs, tmp_path, settings, share):
    """After 4 updates from logs, the third in an env is a quarter of the way."""
    ImplicitQLearning("MlpPolicy", logs, **SMALL, **settings).learn_offline(4).save(tmp_path / "model")
    model = load(tmp_path / "model", Game())
    for _ in range(3):
        model.train(1, 8)
    rates = {name: optimizer.param_groups[0]["lr"] for name, optimizer in model.updater.optimizers.items()}
    assert rates["actor"] == pytest.approx(share * rates["critic"])


def test_a_checkpoint_holds_all_logs_or_says_that_it_has_none(logs, tmp_path, monkeypatch):
    monkeypatch.setattr(replay_files, "RECENT_BYTES", 1)
    monkeypatch.setattr(replay_files, "FEWEST_RECENT_STEPS", 7)
    model = MADDPG("MlpPolicy", logs, **SMALL)
    model.save(tmp_path / "default")
    model.save(tmp_path / "none", exclude=["replay_buffer"])
    assert load(tmp_path / "default").learn_offline(1).replay_buffer.size() == 20
    with pytest.raises(ValueError, match="no steps with rewards"):
        load(tmp_path / "none").learn_offline(1)
    with pytest.warns(UserWarning, match="without its 20 logged steps"):
        load(tmp_path / "none", Game()).learn(1)
    assert load(tmp_path / "none", logs).learn_offline(1).replay_buffer.size() == 20


@pytest.mark.parametrize("ids", ["ab", "ba"])
def test_a_model_from_a_table_takes_the_env_whatever_its_order_and_bounds(ids, tmp_path):
    def game():
        spaces = {agent: (Box(0, 9 if agent == "a" else 8, (1,)), Box(0, 10, (1,))) for agent in ids}
        observed = {"a": np.float32([1]), "b": np.float32([2])}
        return Game(spaces, observe=lambda _, agent: observed[agent], pay=lambda _, agent: float(agent == "a"))

    rng = np.random.default_rng(0)
    table = record_demonstrations(
        lambda _: {"a": rng.uniform(1, 2, 1), "b": rng.uniform(8, 9, 1)}, game(), 2
    ).to_table()
    ImplicitQLearning("MlpPolicy", Demonstrations.from_table(table), **SMALL).learn_offline(2).save(tmp_path / "model")
    env = game()
    model = load(tmp_path / "model", env).learn(10, EvalCallback(make_vec_env(game), eval_freq=10, n_eval_episodes=1))

    assert evaluate_agents(model, env, 1).returns == {"a": 5, "b": 0}
    assert np.max(env.actions_of("a")) <= 2 < 8 <= np.min(env.actions_of("b"))
    collected = model.replay_buffer.steps
    assert collected.rewards_at(np.arange(2), None).tolist() == [[1, 0]] * 2
    assert collected.observation_at(np.arange(1))["block0.vector"].item() == 1


def test_a_model_from_logs_goes_on_in_a_game_of_turns():
    def game():
        return Timetable(["a", "b", "a"], has_turns=True)

    model = ImplicitQLearning("MlpPolicy", record_demonstrations("random", game(), 3), **SMALL).learn_offline(2)
    model.set_env(game())
    assert model.learn(12).replay_buffer.size() == 9 + 12


@pytest.mark.parametrize(
    "spaces", [team("a", action=Box(0, 0.1, (1,))), team("a", action=Discrete(2)), team("a", observed=Box(0, 1, (2,)))]
)
def test_an_env_that_does_not_hold_the_logs_spaces_is_refused(spaces):
    model = model_of({"a": steps_at([0, 1])})
    for use in (model.set_env, lambda env: evaluate_agents(model, env)):
        with pytest.raises(ValueError, match="built from logs. Read those with the env's"):
            use(Game(spaces))


def test_what_cannot_be_learned_from_is_refused(logs):
    bare = Demonstrations([{"a": ([[0.0], [1.0]], [[0.5], [0.7]])}])
    with pytest.raises(ValueError, match="no steps with rewards.*behavior_cloning"):
        MADDPG("MlpPolicy", bare).learn_offline()
    with pytest.raises(ValueError, match="lack the rewards of agent 'a'"):
        MADDPG("MlpPolicy", Game(team("a"))).load_replay_buffer(bare)
    with pytest.raises(ValueError, match="lack the rewards of agent 'a'"):
        MADDPG("MlpPolicy", logs).set_env(bare)
    with pytest.raises(ValueError, match="no step of 'c'"):
        MADDPG("MlpPolicy", Game(team("a", "b", "c"))).load_replay_buffer(logs)
    with pytest.raises(ValueError, match="from_table"):
        MADDPG("MlpPolicy", logs.to_table())
    with pytest.raises(ValueError, match="hold no transition"):
        model_of({"a": steps_at([0])})
    with pytest.raises(ValueError, match="only learns from its own fresh steps"):
        MAPPO("MlpPolicy", logs).learn_offline()
    with pytest.raises(ValueError, match="Call set_env first"):
        MADDPG("MlpPolicy", logs).learn_offline(1, EvalCallback(make_vec_env(Game)))
    with pytest.raises(ValueError, match="needs an env.*evaluate_offline"):
        evaluate_agents("random", logs)


def test_logs_whose_reward_is_all_in_unterminated_last_steps_are_refused():
    with pytest.raises(ValueError, match="Most of the logs' reward.*mark them as terminated"):
        MADDPG("MlpPolicy", Demonstrations([Trajectory([[0.0], [1.0]], [[0.5], [0.7]], rewards=[0, 1])]))


def test_in_turns_an_agents_last_step_is_unfinished_though_another_agent_moves_later():
    def logs(**ending):
        own = partial(Trajectory, np.zeros((3, 1)), [0, 1, 0], rewards=[0, 0, 1], **ending)
        return Demonstrations([{"a": own(steps=[0, 2, 4]), "b": own(steps=[1, 3, 5])}])

    with pytest.raises(ValueError, match="Most of the logs' reward"):
        MADDPG("MlpPolicy", logs())
    assert MADDPG("MlpPolicy", logs(terminated=[0, 0, 1])).replay_buffer.size() == 6
    with pytest.raises(ValueError, match="leave bootstrap_terminal out"):
        MADDPG("MlpPolicy", logs(terminated=[0, 0, 1]), replay_buffer_kwargs={"bootstrap_terminal": True})


def test_a_mixer_notices_the_logs_of_opponents():
    game = Game(team("a", "b", action=Discrete(2)), pay=lambda _, agent: 1.0 if agent == "a" else -1.0)
    with pytest.warns(UserWarning, match="they are opponents"):
        QMIX("MlpPolicy", record_demonstrations("random", game, 100))


def test_any_algorithm_clones_logs_without_rewards_or_an_env():
    logs = Demonstrations([(np.float32([[0], [1]]), [2, 0])])
    model = behavior_cloning(MAPPO("MlpPolicy", logs, seed=0), logs, gradient_steps=40)
    assert [model.predict(np.float32([seen]), deterministic=True)[0] for seen in (0, 1)] == [2, 0]


@pytest.mark.parametrize("longest_piece", [512, 2])
def test_lstm_states_of_logs_are_those_of_acting(monkeypatch, longest_piece):
    monkeypatch.setattr(logged_steps, "LONGEST_PIECE", longest_piece)
    logs = Demonstrations([{"a": steps_at(range(5), terminated=True)}] * 2, observation_space=LINE)
    model = MADDPG("MlpLstmPolicy", logs, policy_kwargs={"lstm_hidden_size": 3}, **SMALL)
    for _ in range(2):
        logged_steps.refresh_rnn_states(model.policy, model.replay_buffer.logs)

    state = None
    stored = model.replay_buffer.logs.arrays[RNN_STATES]
    assert not stored[[0, 5]].any()
    for time in range(4):
        _, state = model.predict({"a": np.float32([time])}, state)
        np.testing.assert_allclose(stored[6 + time, :, :6].ravel(), state[0].ravel(), atol=2e-3)
