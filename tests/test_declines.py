"""A path that is not taken says why, once."""

import logging

import pytest

from sb3_marl import IPPO
from sb3_marl.utils.declines import Declines
from tests.games import Game, team
from tests.helpers.backends import n_graphs, without_kernels


def test_each_reason_is_given_once(caplog):
    declines = Declines()

    def decline_twice():
        for _ in range(2):
            declines.warn("asked for")
            declines.log("on by default")
            declines.log("for another reason")

    with caplog.at_level(logging.INFO, "sb3_marl"), pytest.warns(UserWarning, match="asked for") as caught:
        decline_twice()
    assert len(caught) == 1
    assert caplog.messages == ["on by default", "for another reason"]


def test_an_epochs_smaller_last_minibatch_is_logged_and_gets_no_graph(caplog):
    model = IPPO("MlpPolicy", Game(team("a")), n_steps=6, batch_size=4, policy_kwargs={"net_arch": []}, compile=True)
    with caplog.at_level(logging.INFO, "sb3_marl"), without_kernels():
        model.learn(6)
    assert caplog.text.count("A batch that is smaller than the others runs uncompiled") == 1
    assert n_graphs(model) == 1
