"""Names and options that a user of SB3 brings along, misspelt ones, and sizes that cannot fit."""

import inspect

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium.spaces import Box, Dict
from torch import nn

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, QMIX, load
from sb3_marl.extend import policy_variants
from sb3_marl.imitation import GAILRewardWrapper
from sb3_marl.utils.validation import suggest
from tests.deployment.actors import OFF, ON, PIXELS, game
from tests.games import THREE_LEVELS, UNIT, Game, team
from tests.helpers import act
from tests.helpers.networks import linear_layers


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(MAPPO, ON), (MADDPG, OFF), (MASAC, OFF), (IDQN, OFF), (QMIX, OFF)]
)
@pytest.mark.parametrize(
    ("policy", "observed"), [("CnnLstmPolicy", Box(0, 1, (4, 4))), ("MultiInputLstmPolicy", Dict(a=UNIT, b=PIXELS))]
)
def test_sb3_contribs_recurrent_policies_have_a_cnn_and_an_lstm(algorithm, settings, policy, observed, tmp_path):
    options = {"lstm_hidden_size": 2, "net_arch": [], "features_extractor_kwargs": {"cnn_output_dim": 2}}
    model = algorithm(policy, game(observed, THREE_LEVELS), policy_kwargs=options, **settings).learn(6)
    assert any(isinstance(module, nn.Conv2d) for module in model.policy.actor.modules())
    model.save(tmp_path / "model")
    seen = {"a": observed.sample()}
    actions, state = load(tmp_path / "model").predict(seen, deterministic=True)
    assert actions == act(model, seen)
    assert not np.array_equal(state, model.predict(seen, state)[1])


def options_of(*algorithms):
    """Each optional argument of these algorithms' policies, with its default."""
    signatures = [inspect.signature(policy) for each in algorithms for policy in each.policy_aliases.values()]
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


@pytest.mark.parametrize("algorithm", [MAPPO, IDQN])
def test_no_option_of_sb3_or_sb3_contrib_is_unknown(algorithm):
    contrib = [getattr(sb3_contrib, name) for name in sb3_contrib.__all__]
    options = options_of(*contrib, sb3.DQN, sb3.TD3, sb3.SAC, sb3.PPO)
    assert len(options) > 20
    refusals = {}
    for name, default in options.items():
        if not name.startswith("features_extractor"):
            try:
                algorithm("MlpPolicy", game(UNIT, THREE_LEVELS), policy_kwargs={name: default})
            except ValueError as error:
                refusals[name] = str(error)
    assert all(message.startswith(f"SB3's {name}=") for name, message in refusals.items())
    assert "write an actor_class" in refusals["ortho_init"]
    assert "Use MlpLstmPolicy" in refusals["lstm_hidden_size"]


def test_pasted_options_that_ask_for_what_happens_anyway_are_taken():
    options = {"ortho_init": False, "n_lstm_layers": 1, "shared_lstm": False, "net_arch": [{"pi": [3], "vf": [5]}]}
    policy = MAPPO("MlpLstmPolicy", Game(), policy_kwargs=options).policy
    assert linear_layers(policy.actor)[0].weight.shape[1] == 3
    assert policy.critic_widths == [5]


@pytest.mark.parametrize(
    ("given", "known", "meant"),
    [
        ("Learning-Rate", ["learning_rate", "learning_starts"], "learning_rate"),
        ("gamam", ["gamma", "tau"], "gamma"),
        ("noise", ["action_noise", "seed"], "action_noise"),
        ("ortho_init", ["log_std_init"], None),
        ("learning_starts", ["learning_rate"], None),
        ("vf_coef", ["ent_coef"], None),
        ("gae_lambda", ["td_lambda"], None),
        ("clip_range_vf", ["clip_range"], None),
        ("MultiInputLstmPolicy", ["MultiInputPolicy"], None),
        ("agent_7", ["agent_0", "agent_1"], None),
        ("size", ["batch_size", "buffer_size"], None),
    ],
)
def test_a_hint_names_only_what_is_misspelt(given, known, meant):
    assert suggest(given, known).startswith("Choose from" if meant is None else f"Did you mean {meant!r}")


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (MADDPG, "MlpPolicy", {"net_arch": [10**6, 10**6]}),
        (IDQN, "MlpPolicy", {"net_arch": [10**12]}),
        (MAPPO, "MlpPolicy", {"net_arch": {"pi": [], "vf": [10**4] * 10**4}}),
        (MASAC, "MlpPolicy", {"n_critics": 10**9}),
        (QMIX, "MlpPolicy", {"mixer_width": 10**6, "layer_norm": False}),
        (MAPPO, "MlpLstmPolicy", {"lstm_hidden_size": 10**10}),
        (MAPPO, "EntityPolicy", {"embedding_size": 10**12}),
        (MAPPO, "CnnPolicy", {"features_extractor_kwargs": {"cnn_output_dim": 10**12}}),
    ],
)
def test_networks_that_cannot_fit_are_refused_before_they_are_allocated(algorithm, policy, options, monkeypatch):
    def small_only(shape):
        assert np.prod(shape) < 10**6
        return th.zeros(shape)

    stand_in = type("Torch", (), {"empty": small_only, "as_tensor": th.as_tensor})
    monkeypatch.setattr("sb3_marl.networks.layers.th", stand_in)
    with pytest.raises(ValueError, match=r"would have [\d,]+ weights.*of memory\. Lower"):
        algorithm(policy, game(Box(0, 1, (4, 4)), THREE_LEVELS), policy_kwargs=options)


def test_discriminators_that_cannot_fit_are_refused():
    with pytest.raises(ValueError, match="Lower GAILRewardWrapper's net_arch"):
        GAILRewardWrapper(Game(), [{"a": ([1], [0])}], net_arch=[10**6, 10**6])


def test_the_variants_of_a_subclass_of_an_lstm_policy_keep_its_lstm():
    class Mine(MADDPG.policy_aliases["MlpLstmPolicy"]):
        pass

    model = MADDPG(policy_variants(Mine)["MlpPolicy"], Game(team("a")))
    assert model.predict({"a": np.zeros(1, np.float32)})[1] is not None


def test_an_algorithm_may_call_a_network_of_its_own_head():
    class WithHead(MADDPG):
        def build_networks(self):
            super().build_networks()
            self.policy.head = nn.Linear(1, 1)

    model = WithHead("MlpPolicy", Game(team("a")), learning_starts=2, batch_size=2, buffer_size=9, gradient_steps=1)
    assert "head.weight" in model.learn(4).get_parameters()["policy"]
