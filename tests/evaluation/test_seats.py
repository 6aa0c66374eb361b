"""Policies in other agents' seats, random play, pools, and all of those in games of turns."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDDPG, IPPO, evaluate_agents, load, make_vec_env
from sb3_marl.cli import main
from sb3_marl.imitation import record_demonstrations
from sb3_marl.spaces.roster import ACTING, WAITING
from sb3_marl.wrappers import FixedAgents
from tests.games import LINE, UNIT, Game, clock, noise, one_shot, team
from tests.helpers import ONE, act, same_weights
from tests.helpers.buffers import stored


def own_action(game, agent):
    return game.actions[agent][0]


def actions_in(agents, policy):
    """What each agent does in a game where all observe 1."""
    returns = evaluate_agents(policy, one_shot(team(*agents), own_action), 1).returns
    return [returns[agent][0] for agent in agents]


def test_a_model_takes_its_own_seat_or_the_next_with_equal_spaces_or_the_chosen_one():
    model = IDDPG("MlpPolicy", Game(team("red_0", "red_1")), seed=0)
    first, second = (action[0] for action in act(model, {"red_0": ONE, "red_1": ONE}).values())
    assert first != pytest.approx(second)
    assert actions_in(["red_1", "blue_0"], model) == pytest.approx([second, first])
    assert actions_in(["blue_0", "blue_1", "blue_2"], model) == pytest.approx([first, second, first])
    assert actions_in(["red_0", "red_1"], (model, "red_1")) == pytest.approx([second, second])
    assert actions_in(["red_0", "red_1"], (model, ["red_1", "red_0"])) == pytest.approx([second, first])


def test_a_seat_that_does_not_fit_is_refused():
    model = IDDPG("MlpPolicy", Game(team("a") | team("b", observed=UNIT)))
    for policy, agents, message in [
        ((model, "b"), team("a"), "cannot drive agent 'a' as its 'b': its observation space"),
        ((model, "c"), team("a"), "names 'c', which matches no agent of the model"),
        ((model, "*"), team("x", "y", "z"), "Choose one, or one for each"),
        (model, team("x", action=LINE), "whose spaces are different"),
        (("random", "a"), team("a"), "a pool is a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate_agents(policy, Game(agents))


def test_random_play_is_legal_uniform_and_seeded():
    action_space = spaces.Dict(move=spaces.Discrete(4, start=1), push=spaces.Box(2.0, 4.0, (1,)), free=LINE)

    def played(seed):
        game = Game(team("a", action=action_space), 600, inform=lambda *_: {"action_mask": np.int8([1, 0, 1, 1])})
        evaluate_agents("random", game, 1, seed=seed)
        assert all(action_space.contains(action) for action in game.actions_of("a"))
        return np.array([[action["move"], action["push"][0]] for action in game.actions_of("a")])

    moves, pushes = played(0).T
    assert np.bincount(moves.astype(int)) == pytest.approx([0, 200, 0, 200, 200], abs=40)
    assert 2 not in moves
    assert np.quantile(pushes, [0.1, 0.5, 0.9]) == pytest.approx([2.2, 3, 3.8], abs=0.12)
    assert np.array_equal(played(0)[:, 0], moves)
    assert not np.array_equal(played(1)[:, 0], moves)


def test_random_is_random_beside_a_checkpoint_of_that_name(tmp_path, monkeypatch, capsys):
    def printed_score(player):
        assert main(["eval", player, "--env", "batched/simple_spread", "--episodes", "2", "--no-random"]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    env = make_vec_env("batched/simple_spread")
    score = evaluate_agents("random", env, 2, seed=0).mean
    printed = printed_score("random")
    model = IDDPG("MlpPolicy", env, buffer_size=10)
    model.save("random")
    assert evaluate_agents("random", env, 2, seed=0).mean == score
    assert evaluate_agents("random.zip", env, 2, seed=0).mean == evaluate_agents(model, env, 2, seed=0).mean != score
    assert printed_score("random") == printed != printed_score("random.zip")


def test_a_model_is_asked_only_where_its_agent_moves():
    asked = []

    class Watched(IPPO):
        def predict(self, observation, *args, **kwargs):
            asked.append(observation[ACTING][:, 1].tolist())
            return super().predict(observation, *args, **kwargs)

    env = make_vec_env("batched/tictactoe", 8)
    evaluate_agents({"player_1": "random", "player_2": Watched("MlpPolicy", env)}, env, 8, seed=0)
    assert all(all(moves) for moves in asked)
    assert min(map(len, asked)) < 8


def test_an_lstm_that_plays_both_seats_keeps_a_state_for_each():
    env = make_vec_env("batched/connect_four", 3)
    model = IPPO("MlpLstmPolicy", env, seed=0)
    for parameter in model.policy.parameters():
        parameter.data *= 4  # So that the RNN state decides the move.
    policies = {"player_*": (model, "player_0")}
    for episode in record_demonstrations(policies, env, 6, seed=0).episodes:
        for observations, actions in episode.values():
            state = None
            for turn, action in enumerate(actions):
                observation = {"player_0": {key: values[turn] for key, values in observations.items()}}
                expected, state = model.predict(observation, state, deterministic=True)
                assert expected["player_0"] == action


def constant(value):
    return lambda observations: dict.fromkeys(observations, np.float32([value]))


def test_each_episode_draws_one_opponent_from_a_pool_and_the_seed_decides_which():
    def opponents(seed):
        inner = make_vec_env(lambda: Game(length=3, pay=lambda game, _: game.actions["b"][0], observe=noise), 4)
        env = FixedAgents(inner, {"b": [constant(0.25), constant(0.5), constant(1.0)]})
        env.seed(seed)
        env.reset()
        rewards = np.array([env.step(np.zeros((4, 1)))[1] for _ in range(90)]).reshape(30, 3, 4)
        assert (rewards == rewards[:, :1]).all()
        return rewards[:, 0]

    drawn = opponents(0)
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == [0.25, 0.5, 1.0]
    assert counts.min() > 25
    assert (drawn != drawn[:, :1]).any()
    assert (drawn != drawn[:1]).any()
    assert np.array_equal(opponents(0), drawn)
    assert not np.array_equal(opponents(1), drawn)
    with pytest.raises(ValueError, match="The pool for 'b' is empty"):
        FixedAgents(Game(), {"b": []})


def test_the_learner_waits_while_a_fixed_agent_moves():
    env = FixedAgents(make_vec_env("batched/tictactoe"), {"player_1": "random"})
    observation = env.reset()
    assert (observation[ACTING].item(), observation[WAITING].item()) == (False, True)
    observation, *_ = env.step(np.zeros((1, 1), int))
    assert (observation[ACTING].item(), observation[WAITING].item()) == (True, False)
    assert observation["block0.mask"].sum() == 8


def test_a_run_against_a_pool_with_an_lstm_and_chance_resumes_exactly(tmp_path):
    snapshot = IPPO("MlpLstmPolicy", make_vec_env("batched/tictactoe"), seed=3)

    def env():
        pool = ["random", (snapshot, "player_2")]
        return FixedAgents(make_vec_env("batched/tictactoe", 4), {"player_1": pool}, deterministic=False)

    def learner():
        return IPPO("MlpPolicy", env(), n_steps=12, batch_size=48, n_epochs=1, seed=0)

    unbroken = learner().learn(192)
    first_half = learner().learn(108)
    first_half.save(tmp_path / "half", include=first_half.extras)
    resumed = load(tmp_path / "half", env()).learn(84, reset_num_timesteps=False)
    assert same_weights(resumed, unbroken)


@pytest.mark.filterwarnings("error")
def test_a_released_run_against_a_pool_goes_on_with_its_episodes():
    """Release 0.2 wrote the file after 24 steps, and its next 36 ended these episodes."""

    def first_free(observations, action_masks):
        return {agent: int(mask.argmax()) for agent, mask in action_masks.items()}

    env = FixedAgents(make_vec_env("batched/tictactoe", 3), {"player_1": ["random", first_free]})
    model = load(Path(__file__).parents[1] / "storage/fixtures/players/pool.zip", env, device="cpu")
    model.learn(36, reset_num_timesteps=False)
    assert [episode["l"] for episode in model.ep_info_buffer] == [5, 5, 5, 5, 7, 9, 8, 5]


def test_a_recurrent_model_of_sb3_contrib_keeps_its_state_through_each_episode():
    alone = gymnasium.make("Pendulum-v1")
    model = RecurrentPPO("MlpLstmPolicy", alone, seed=0, policy_kwargs={"lstm_hidden_size": 4, "n_lstm_layers": 2})
    seen = np.float32([1, 0, 3])
    expected = []
    state = None
    for _ in range(3):
        action, state = model.predict(seen, state, deterministic=True)
        expected.append(action.item())
    assert expected[1] != pytest.approx(expected[0], rel=1e-3)

    spaces = team("a", "b", observed=alone.observation_space, action=alone.action_space)
    games = [Game(spaces, 3, observe=lambda game, agent: seen) for _ in range(3)]
    evaluate_agents(model, make_vec_env(iter(games).__next__, 3), 6)
    for game in games:
        assert np.ravel(game.actions_of("b")) == pytest.approx(2 * expected, rel=1e-4)


def test_fixed_agents_play_inside_a_frame_stack_as_their_model_would():
    def stacked(game):
        return VecFrameStack(make_vec_env(game), 2)

    opponent = IDDPG("MlpPolicy", stacked(Game()), buffer_size=9, seed=0)
    alone = Game(length=3, observe=clock)
    evaluate_agents(opponent, stacked(alone), 1)

    game = Game(length=3, observe=clock)
    env = FixedAgents(stacked(game), {"a": opponent})
    learner = IDDPG("MlpPolicy", env, buffer_size=3).learn(3)
    assert np.array_equal(game.actions_of("a"), alone.actions_of("a"))
    assert stored(learner).next_observations.vectors[0][0].T.tolist() == [[0, 1], [1, 2], [2, 3]]
    evaluate_agents(learner, VecFrameStack(FixedAgents(Game(), {"a": "random"}), 2), 1)
