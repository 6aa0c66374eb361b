"""Settings as people type and save them."""

import codecs

import pytest
import torch as th

from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.experiments.runs import Run, setting_keys
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.storage.yaml_reader import read_yaml
from sb3_marl.zoo import catalogue
from sb3_marl.zoo.settings import algorithm_arguments, parse_value

TEXT = "# Réglages\nlearning_rate: 1e-3\nbuffer_size: 1e6\nn_timesteps: 100_000\npolicy_kwargs:\n  net_arch: [64, 32]\n"
MEANT = {"learning_rate": 0.001, "buffer_size": 10**6, "n_timesteps": 10**5, "policy_kwargs": {"net_arch": [64, 32]}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "settings.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return catalogue.file_settings(tmp_path / "settings.yml", "my-env", setting_keys("maddpg"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace(": ", ":\t"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
        TEXT.replace("1e6", "!!float 1e6").replace("1e-3", "1.E-3"),
        TEXT.replace("\n  net_arch: [64, 32]", ' "dict(net_arch=[64, 32])"'),
        TEXT.replace("1e-3", "'1e-3'"),
        "other: {gamma: 0.1}\nmy-env:\n  " + TEXT.replace("\n", "\n  "),
        "default:\n  " + TEXT.replace("\n", "\n  "),
    ],
    ids=["plain", "bom crlf", "utf-16", "cp1252", "tabs", "pasted", "tagged", "rl zoo", "quoted", "by env", "default"],
)
def test_read_as_meant(read, content):
    assert read(content) == MEANT


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gamma: 0.9\ngamma: 0.8", "line 2 sets 'gamma' a second time"),
        ("policy_kwargs:\n\tnet_arch: [1]", "line 2.*Indent with spaces"),
        ("gamma:0.9", "with a space after the colon"),
        ("my-emv: {gamma: 0.9}", "no settings for 'my-env'. Did you mean 'my-emv'"),
        ("gamma: !!python/object/apply:os.getcwd []", "Only plain values"),
        ("policy_kwargs: \"dict(a=__import__('os').getcwd())\"", "no code is run"),
        ("#" * 2**20 + "\n", "larger than the limit of 1 MiB"),
        ("a: " + "[" * 10_000, "nested deeper than the limit of 32"),
        ("a: &a [*a]", "nested deeper than the limit of 32"),
        (BOMB, "more than the limit of 100,000 values"),
    ],
    ids=lambda text: text[:20],
)
def test_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_misspelt_key_gets_the_nearest(read):
    with pytest.raises(TypeError, match="no argument 'learning_rte'. Did you mean 'learning_rate'"):
        Run("MADDPG", "my-env", 0, read("learning_rte: 1e-3"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("true", True),
        ("None", None),
        ("-1", -1),
        ("by_role", "by_role"),
        ("[1, episode]", [1, "episode"]),
    ],
)
def test_values_on_the_command_line(text, value):
    assert parse_value(text) == value


def test_schedules_noises_and_classes_by_name(read):
    arguments = algorithm_arguments(
        read(
            "learning_rate: lin_1e-2\n"
            "actor_learning_rate: {start: 0.4, end: 0.2}\n"
            "action_noise: {'a*': {type: ou, sigma: 0.3}, b: {sigma: 0.1}, c: null}\n"
            "policy_kwargs: dict(activation_fn=nn.Tanh)\n"
        )
    )
    assert [arguments[key](0.5) for key in ("learning_rate", "actor_learning_rate")] == pytest.approx([0.005, 0.3])
    assert arguments["action_noise"] == {"a*": OrnsteinUhlenbeckNoise(0.3), "b": GaussianNoise(0.1), "c": None}
    assert arguments["policy_kwargs"] == {"activation_fn": th.nn.Tanh}


TUNED = [(path.stem, env) for path in sorted((catalogue._FOLDER / "tuned").iterdir()) for env in read_yaml(path)]


@pytest.mark.parametrize(("algo", "env"), TUNED)
def test_tuned_settings_build_their_model(algo, env):
    settings = catalogue.tuned_settings(algo, env)
    run = Run(algo, env, 0, settings | {"n_envs": 1, "n_workers": 0})
    assert ALGORITHMS[algo](settings.get("policy", "MlpPolicy"), run.make_env(), **algorithm_arguments(settings)).agents
