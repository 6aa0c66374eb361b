"""Settings as people type and save them."""

import codecs

import pytest
import torch as th

from sb3_marl.cli import main
from sb3_marl.experiments.runs import Options, Run, new_model
from sb3_marl.experiments.settings_files import read_settings
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo import catalogue
from sb3_marl.zoo.settings import algorithm_arguments, parse_value
from tests.helpers import ROOT

TEXT = "# Réglages\nlearning_rate: 1e-3\nbuffer_size: 1e6\nn_timesteps: 100_000\npolicy_kwargs:\n  net_arch: [64, 32]\n"
MEANT = {"learning_rate": 0.001, "buffer_size": 10**6, "n_timesteps": 10**5, "policy_kwargs": {"net_arch": [64, 32]}}


@pytest.fixture
def read(tmp_path):
    def read(content, env="my-env"):
        (tmp_path / "settings.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_settings(tmp_path / "settings.yml", "maddpg", env)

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
        "other:\n  note: |\n    text\n\t\ndefault:\n  " + TEXT.replace("\n", "\n  "),
        TEXT.replace("1e6", "!!float 1e6").replace("1e-3", "1.E-3"),
        TEXT.replace("\n  net_arch: [64, 32]", ' "dict(net_arch=[64, 32])"'),
        TEXT.replace("1e-3", "'1e-3'"),
        "other: {gamma: 0.1}\nmy-env:\n  " + TEXT.replace("\n", "\n  "),
        "default:\n  " + TEXT.replace("\n", "\n  "),
    ],
    ids=[
        *("plain", "bom crlf", "utf-16", "cp1252", "tabs", "pasted", "tab after a block of text"),
        *("tagged", "rl zoo", "quoted", "by env", "default"),
    ],
)
def test_read_as_meant(read, content):
    assert read(content) == MEANT


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gamma: 0.9\ngamma: 0.8", "line 2 sets 'gamma' a second time"),
        ("policy_kwargs:\n\tnet_arch: [1]", "line 2.*Indent with spaces"),
        ("gamma: !!timestamp x", "Cannot read"),
        ("gamma:0.9", "with a space after the colon"),
        ("my-emv: {gamma: 0.9}", "no settings for 'my-env'. Did you mean 'my-emv'"),
        ("gamma: !!python/object/apply:os.getcwd []", "Only plain values"),
        ("policy_kwargs: \"dict(a=__import__('os').getcwd())\"", "no code is run"),
        ("#" * 2**20 + "\n", "larger than the limit of 1 MiB"),
        ("a: " + "[" * 10_000, "nested deeper than the limit of 32"),
        ("- " * 10_000, "nested deeper than the limit of 32"),
        ("a: &a [*a]", "nested deeper than the limit of 32"),
        (BOMB, "more than the limit of 100,000 values"),
        (f"a: &a {'x' * 1000}\nb: [{'*a, ' * 30_000}]", "aliases expanded, it is larger than the limit of 1 MiB"),
        # The bracket is never closed, so only a refusal that comes before parsing names the limit.
        ("a: [" + "1," * 500_000, "more than the limit of 100,000 values"),
        (b"gamma: \x81\x8d", "Save it as UTF-8"),
        (TEXT.encode("utf-16-le"), "line 1: it holds the control character"),
        (
            "default: {gamma: 0.9}\nlearning-rate: 0.1",
            "'learning-rate' outside .* mean 'learning_rate'",
        ),
        ("default: {gamma: 0.9}\ntau: 0.1", "'tau' outside of its blocks. Move it"),
        ("my-env: {gamma: 0.9}\npolicy-kwargs: {net_arch: [8]}", "Did you mean 'policy_kwargs'"),
        ("default: {gamma: 0.9}\nmy-emv: {gamma: 0.8}", "'my-emv', which is no env. Did you mean 'my-env'"),
        ("default: {}\nlr: 0.1", "set nothing: 'lr'"),
        ("default: {gamma: 0.9}\nlr: &unused 0.1", "set nothing: 'lr'"),
        ("my-env:\nlr: 0.1", "set nothing: 'lr'"),
        ("n_timesteps: 100,000", "n_timesteps in .* 100,000 could be one number or several"),
        ("gamma: 0.9\na: [1,000, 5,000]", "line 2: 1,000 could be one number or several"),
        ("a: [500, 1,500]", "1,500 could be"),
        ("a: [0,01,0,1]", "0,01,0,1 could be"),
        ("{n_timesteps: 250,500, gamma: 0.9}", "250,500 could be"),
        ("policy_kwargs: dict(net_arch=[1,024, 64])", "1,024 could be"),
    ],
    ids=lambda text: text[:20],
)
def test_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


SPREAD = "batched/simple_spread"


@pytest.mark.parametrize("name", ["batched/simple_sprad", "bached/simple_spread", "simple_spread"])
def test_a_block_that_misses_its_env_is_named(read, name):
    with pytest.raises(ValueError, match=f"'{name}', which is no env. Did you mean '{SPREAD}'"):
        read(f"default: {{gamma: 0.9}}\n{name}: {{gamma: 0.8}}", SPREAD)


def test_a_block_for_a_packages_env_that_may_be_misspelt_is_refused(read):
    for name, env in (
        ("tests.games:Gane", "tests.games:Game"),
        ("test.games:Game", "tests.games:Game"),
        ("vmas/balanse", "vmas/balance"),
    ):
        with pytest.raises(ValueError, match=f"has a block for '{name}'.*'{env}'"):
            read(f"default: {{gamma: 0.9}}\n{name}: {{gamma: 0.8}}", env)
    assert read("default: {gamma: 0.9}\nnot_installed:Game: {}", "tests.games:Game") == {"gamma": 0.9}


@pytest.mark.filterwarnings("error::UserWarning")
def test_blocks_for_other_envs_and_for_anchors_are_no_mistakes(read):
    text = "base: &base {gamma: 0.9}\ndefault: *base\nmpe/simple_spread_v4: {gamma: 0.8}\nNotInstalled-v0: {tau: 1}"
    assert read(text, SPREAD) == {"gamma": 0.9}
    assert read("rate: &rate 0.1\ndefault: {learning_rate: *rate}") == {"learning_rate": 0.1}
    assert read(text, "mpe/simple_spread-v4") == {"gamma": 0.8}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('env_kwargs: {N: "4"}', "env_kwargs.N is passed on as the text '4'.*take away its quotes"),
        ('env_kwargs: {a: {b: ["false"]}}', "env_kwargs.a.b is passed on as the text 'false'"),
        ("env_kwargs:\n  max_cycles: 1,000", "the text '1,000'. Write numbers without commas"),
    ],
)
def test_what_may_be_meant_gets_a_warning(read, content, message):
    with pytest.warns(UserWarning, match=message):
        read(content)


def test_lists_need_no_spaces(read):
    text = "a: [[64,64], [128,256], [0,100,200], [0.5,0.05], [08,09], [128,256,\n  512], ['1,000']]  # 1,000"
    assert read(text)["a"] == [[64, 64], [128, 256], [0, 100, 200], [0.5, 0.05], [8, 9], [128, 256, 512], ["1,000"]]


def test_quoted_text_is_left_alone(read):
    pasted = "a:\tb\N{NO-BREAK SPACE}\N{MINUS SIGN}1\t# c"
    text = f"single:\t'{pasted}'\t\ndouble: \"{pasted}\"\nblock: |-\n  {pasted}\nbare: \N{MINUS SIGN}1\t# one"
    assert read(text) == {"single": pasted, "double": pasted, "block": pasted, "bare": -1}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("→", "utf-8"), ("×b-", "utf-8"), ("日本語", "utf-8"), ("日本語", "utf-16"), ("Größe in €", "cp1252")],
)
def test_a_few_characters_are_enough_to_tell_the_encoding(read, text, encoding):
    assert read(f"a: {text}\n".encode(encoding)) == {"a": text}


LONG = "x" * 20_000
SWEEP = "algos: ddpg\nenvs: Pendulum-v1\nseeds: [0]\n"
TRAIN = f"train --env {SPREAD} --conf-file"


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        (TRAIN, "n_envs: 1e12", "1,000,000,000,000 do not fit"),
        (TRAIN, "n_timesteps: 250,500", "n_timesteps takes one number"),
        (TRAIN, "gamma: 0,95", "gamma takes one number"),
        (TRAIN, f"[{LONG}]", "must hold lines of"),
        (TRAIN, f"gamma: {LONG}", "gamma must be"),
        (TRAIN, f"gamma: '[{LONG}()]'", "no code is run"),
        (TRAIN, f"gamma: *{LONG}", "undefined alias"),
        (TRAIN, f"? {LONG}\n: 1", "has no argument"),
        (TRAIN, f"? {LONG}\n: {{}}", "has no settings for"),
        (f"tune --env {SPREAD} --space", f"gamma: {LONG}", "a list of choices"),
        ("sweep", f"[[{LONG}]]", "A sweep is lines"),
        ("sweep", SWEEP + "grid: {buffer_size: [1,000, 5,000]}", "line 4: 1,000 could be one number"),
        ("sweep", SWEEP + "grid: {n_envs: [1e12]}", "do not fit"),
        ("sweep", SWEEP.replace("[0]", str(list(range(1001)))) + f"name: {LONG}", "add up to more than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_commands_refusal_is_short(command, content, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.yml").write_text(content)
    assert main([*command.split(), "file.yml"]) == 1
    printed = capsys.readouterr().err
    assert message in printed
    assert len(printed) < 800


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
        ("256,256", [256, 256]),
        ("dict(a='1,000\N{MINUS SIGN}',\N{NO-BREAK SPACE}b=\N{MINUS SIGN}1)", {"a": "1,000\N{MINUS SIGN}", "b": -1}),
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


TUNED = [(path.stem, env) for path in sorted((ROOT / "sb3_marl/zoo/tuned").iterdir()) for env in read_yaml(path)]


@pytest.mark.parametrize(("algo", "env"), TUNED)
def test_tuned_settings_build_their_model(algo, env):
    settings = catalogue.tuned_settings(algo, env)
    if env == "jaxmarl/2s3z":
        # JAX takes seconds to build each map. Here 3m stands for SMAX's spaces, and the zoo's tests play 2s3z itself.
        env, settings = SPREAD, settings | {"env_kwargs": {}}
    run = Run(algo, env, 0, settings | {"n_envs": 1, "n_workers": 0})
    assert new_model(run, run.make_env(), Options("cpu")).agents
