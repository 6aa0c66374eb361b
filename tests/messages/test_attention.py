"""The maths of the channel, against values worked out on paper."""

import math

import numpy as np
import pytest
import torch as th

from sb3_marl.messages.attention import attend, link_draws
from sb3_marl.messages.channel import neighbor_lists


@pytest.mark.parametrize("senders", [None, th.tensor([[[0, 1, 2]] * 3])], ids=["all pairs", "lists"])
def test_an_agent_hears_the_softmax_mean_of_what_arrives(senders):
    messages = th.tensor([[[9.0, 9, 9, 9], [1, 0, 0, 0], [0, 1, 0, 0]]])
    # Divided by the root of 4, agent 0's scores are log 2 and log 5. With nobody's 0, that makes 2 : 5 : 1.
    queries = th.tensor([[[2 * math.log(2), 2 * math.log(5), 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]]])
    arrives = th.tensor([[[False, True, True], [False, False, True], [False, False, False]]])
    heard, weights = attend(queries, messages, senders, arrives)
    np.testing.assert_allclose(weights[0], [[0, 2 / 8, 5 / 8], [0, 0, 1 / 2], [0, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(heard[0], [[2 / 8, 5 / 8, 0, 0], [0, 1 / 2, 0, 0], [0, 0, 0, 0]], atol=1e-6)


def test_lists_of_neighbors_hold_the_flagged_agents_and_are_as_short_as_can_be():
    hears = th.rand(20, 20, 7, generator=th.Generator().manual_seed(0)) < 0.1
    lists = neighbor_lists(hears)
    assert hears.sum(1).max() <= lists.shape[1] < 2 * hears.sum(1).max()
    for agent, sample in np.ndindex(20, 7):
        flagged = set(hears[agent, :, sample].nonzero().flatten().tolist())
        assert sorted(set(lists[agent, :, sample].tolist()) - {agent}) == sorted(flagged - {agent})


def test_links_lose_their_messages_at_the_rate_and_independently():
    draws = th.rand(20_000, 3, generator=th.Generator().manual_seed(0))
    lost = th.stack([link_draws(draws, None, number) < 0.2 for number in range(2)], dim=1)
    by_link = lost[:, :, ~th.eye(3, dtype=th.bool)].flatten(1).float()
    np.testing.assert_allclose(by_link.mean(0), 0.2, atol=0.01)
    np.testing.assert_allclose(by_link.T.corrcoef(), np.eye(12), atol=0.04)
