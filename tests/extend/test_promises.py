"""HAPPO and the example FACMAC are written with nothing but what ``sb3_marl.extend`` promises."""

import ast
import importlib
import inspect

import numpy as np
import pytest
import torch as th

import sb3_marl
from examples import facmac, pqn
from sb3_marl import extend
from sb3_marl.algorithms.ppo import happo
from tests import public_api
from tests.games import Game, team
from tests.helpers import ONE

CLASSES = [value for value in map(vars(extend).get, extend.__all__) if inspect.isclass(value)]


def nodes(module, kind):
    return [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, kind)]


def imports_from_the_package(module):
    assert not any(alias.name.startswith("sb3_marl.") for node in nodes(module, ast.Import) for alias in node.names)
    assert not any(node.level for node in nodes(module, ast.ImportFrom))
    ours = [node for node in nodes(module, ast.ImportFrom) if node.module.startswith("sb3_marl")]
    return [(node.module, alias.name) for node in ours for alias in node.names]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_promised_member_exists(cls):
    promised = public_api.promised_members(cls)
    assert promised
    assert [name for name in promised if not hasattr(public_api.extension_instance(cls), name)] == []


def test_happo_imports_only_what_extend_offers():
    """It lies below ``extend``, and so imports these from where they are defined."""
    imports = imports_from_the_package(happo)
    assert imports
    for module, name in imports:
        assert name in extend.__all__
        assert getattr(importlib.import_module(module), name) is getattr(extend, name)


@pytest.mark.parametrize("example", [facmac, pqn])
def test_an_example_is_short_and_imports_only_public_names(example):
    assert len(inspect.getsource(example).splitlines()) < 150
    public = {(module.__name__, name) for module in (sb3_marl, extend) for name in module.__all__}
    assert set(imports_from_the_package(example)) <= public
    assert not any(node.attr.startswith("_") for node in nodes(facmac, ast.Attribute))


@pytest.mark.parametrize(("module", "algorithm"), [(happo, happo.HAPPO), (facmac, facmac.FACMAC), (pqn, pqn.PQN)])
def test_only_promised_attributes_are_touched(module, algorithm):
    promised = {name for cls in CLASSES for name in public_api.promised_members(cls)}
    promised |= {*algorithm.SETTINGS, *sb3_marl.noise.__all__, "_replace", "learn"}
    others = {*dir(th), *dir(th.Tensor), *dir(np.random.Generator)}
    attributes = nodes(module, ast.Attribute)
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    assert {node.attr for node in attributes} - promised - others - own - set(vars(algorithm)) == set()

    methods = {node.name for node in nodes(module, ast.FunctionDef)}
    inherited = {*dir(algorithm.__bases__[-1]), *dir(algorithm.policy_aliases["MlpPolicy"].__mro__[2])}
    assert methods & inherited <= promised


def test_a_mixer_gives_each_agent_the_value_of_its_own_team():
    game = Game(team("red_0", "red_1", "blue_0"))
    model = facmac.FACMAC("MlpPolicy", game, teams="by_role", mixing="sum", buffer_size=9, seed=0)
    observations = dict.fromkeys(model.agents, ONE)
    values = [model.q_values(observations, observations | {"red_1": ONE * sign}) for sign in (1, -1)]
    assert values[0]["red_0"] == values[0]["red_1"] != values[1]["red_0"]
    assert values[0]["blue_0"] == values[1]["blue_0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "monotone"}, "Did you mean 'monotonic'"), ({"width": 0}, "width"), ({"teams": "all"}, "teams cannot")],
)
def test_a_mixer_refuses_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        extend.TeamMixer(public_api.extension_instance(extend.Roster), **options)
