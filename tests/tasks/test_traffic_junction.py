"""The traffic junction's rules."""

from itertools import pairwise

import numpy as np
import pytest

from sb3_marl import evaluate_agents
from sb3_marl.tasks.traffic_junction import BRAKE, GO, LEVELS, OFF_ROAD, TrafficJunction


@pytest.mark.parametrize(("level", "n_routes"), [("easy", 2), ("medium", 12)])
def test_routes_lead_from_edge_to_edge_and_no_lane_is_driven_both_ways(level, n_routes):
    side, by_entry, *_ = LEVELS[level]
    routes = [route for own in by_entry for route in own]
    assert len({(route[0], route[-1]) for route in routes}) == n_routes
    assert all({0, side - 1} & set(end) for route in routes for end in (route[0], route[-1]))
    moves = {move for route in routes for move in pairwise(route)}
    assert all(np.abs(np.subtract(*move)).sum() == 1 and move[::-1] not in moves for move in moves)


@pytest.mark.parametrize(("second", "collides"), [(GO, True), (BRAKE, False)])
def test_two_cars_that_enter_the_crossing_together_collide(second, collides):
    task = TrafficJunction(1, arrival_rate=0)
    task.reset()
    task.route[0, :3] = 0, 1, 0
    task.position[0, :3] = 2, 2, 6
    task.steps_on_road[0, :3] = 2, 4, 6
    rewards = task.advance({"car": np.array([[GO, second, GO, GO, GO]])})["car"]
    np.testing.assert_allclose(rewards[0], [-0.03 - 10 * collides, -0.05 - 10 * collides, 0, 0, 0])
    assert task.position[0, 2] == OFF_ROAD
    assert task.agent_infos()["car"]["passed"][0].tolist() == [False, False, True, False, False]
    assert task.observe()["car"]["collides"][0, :, 0].tolist() == [collides] * 2 + [False] * 3
    assert task.episode_successes().tolist() == [not collides]


def test_cars_that_never_brake_succeed_if_no_two_arrive_together():
    """In each of the 17 steps whose arrivals reach the crossing in time, two come with the probability 0.1²."""
    task = TrafficJunction(1000, arrival_rate=0.1)
    task.seed(0)
    task.reset()
    for _ in range(20):
        _, _, dones, infos = task.step(np.full((1000, 5), GO))
    assert dones.all()
    assert np.mean([info["is_success"] for info in infos]) == pytest.approx(0.99**17, abs=0.03)


def test_evaluation_reports_the_successes():
    assert evaluate_agents("random", TrafficJunction(4, arrival_rate=0), 4).successes.all()
    assert not evaluate_agents("random", TrafficJunction(4, level="medium", arrival_rate=1), 4).successes.any()
