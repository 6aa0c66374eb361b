"""``sb3-marl card``"""

import io
import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from sb3_marl import IDQN, MADDPG, MAPPO, League, evaluate_agents, load, make_vec_env
from sb3_marl.cards.paths import without_paths
from sb3_marl.cli import main
from sb3_marl.imitation import record_demonstrations
from tests.games import Game, team

#: An observation whose bytes and digits are easy to find in a file.
MARK = np.float32(0.123046875)
AGENTS = ["<img src=x>|[a](b)_0", "`*b*`\n---\n# c_0", "/fleet/robot_0"]
GAME = f"{__name__}:game"


def game(**unused):
    """Only one observation of each episode is marked, so that no mean of observations equals the mark."""
    return Game(team(*AGENTS), observe=lambda game, agent: np.full(1, MARK if game.t == 2 else -1, np.float32))


def stand_still(observations):
    return dict.fromkeys(observations, 0)


def members(content):
    """The bytes of all members of a zip, and of the zips within those."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            member = archive.read(name)
            yield member
            if name.endswith(".npy") and b"PK\x03\x04" in member[:200]:
                yield from members(np.load(io.BytesIO(member)).tobytes())


def holds(path, *traces):
    return any(trace in member for member in members(Path(path).read_bytes()) for trace in traces)


def holds_steps(path):
    return holds(path, MARK.tobytes(), str(float(MARK)).encode())


def block(language):
    tokens = MarkdownIt().parse(Path("card/README.md").read_text("utf-8").split("\n---\n", 1)[1])
    return next(token.content for token in tokens if token.type == "fence" and token.info == language)


def test_a_card_has_metadata_scores_and_a_film_and_its_code_runs(hub, capsys):
    from huggingface_hub import ModelCard

    task = ["--env", "batched/simple_tag", "--env-kwargs", "max_cycles:4"]
    assert main(["train", "--algo", "mappo", *task, "-n", "16", "-params", "n_envs:2", "n_steps:4", "gamma:0.5"]) == 0
    rule = ["--baseline", "random", "--baseline", f"{__name__}:stand_still"]
    assert main(["card", "logs", "--episodes", "3", "--repo-id", "us/tag", "--license", "MIT", *rule]) == 0
    assert sorted(path.name for path in Path("card").iterdir()) == ["README.md", "model.zip", "replay.gif"]
    with Image.open("card/replay.gif") as film:
        assert film.n_frames > 4

    card = ModelCard.load("card/README.md")
    assert (card.data.library_name, card.data.license, card.data.model_name) == ("sb3_marl", "mit", "tag")
    env = make_vec_env("batched/simple_tag", 3, env_kwargs={"max_cycles": 4})
    trained, random = (
        evaluate_agents(policy, env, 3, seed=10_000) for policy in ("logs/mappo/batched-simple_tag_1", "random")
    )
    assert card.data.eval_results[1].metric_value == pytest.approx(trained.returns["agent_0"].mean(), rel=1e-3)
    cells = re.search(r"\| Return of `agent` \| (\S+) ± (\S+) \| (\S+) ± ", card.text).groups()
    expected = [trained.returns["agent_0"].mean(), trained.returns["agent_0"].std(), random.returns["agent_0"].mean()]
    assert list(map(float, cells)) == pytest.approx(expected, rel=1e-3)
    assert f"| A random team | The rule `{__name__}:stand_still` |" in card.text
    assert "`max_cycles=4`" in card.text
    assert {"gamma: 0.5", "n_envs: 2"} <= set(block("yaml").splitlines())

    hub.repositories["us/tag"] = {"main": {"model.zip": Path("card/model.zip").read_bytes()}}
    exec(block("python"), {})
    capsys.readouterr()
    assert main(shlex.split(block("sh"))[1:]) == 0
    assert capsys.readouterr().out.strip() == str(trained)


@pytest.mark.parametrize("algorithm", [MADDPG, MAPPO])
def test_no_step_and_no_path_gets_out_and_users_text_stays_text(make_model, tmp_path, capsys):
    from huggingface_hub import ModelCard

    make_model(
        game(), tensorboard_log=str(tmp_path / "tb"), policy_groups={"fleet": AGENTS[2:], "others": AGENTS[:2]}
    ).learn(17).save("team")
    assert holds_steps("team.zip")
    assert holds("team.zip", str(tmp_path).encode())
    env_kwargs = [f"prices:{tmp_path}/prices.csv", "note:'```\\n<script>'"]
    assert main(["card", "team.zip", "--env", GAME, "--env-kwargs", *env_kwargs, "--episodes", "1"]) == 0
    assert "Leaving out the film" in capsys.readouterr().err
    assert not holds_steps("card/model.zip")
    assert not holds("card/model.zip", tmp_path.name.encode())
    observations = game().reset()[0]
    acted, published = (load(path).predict(observations, deterministic=True)[0] for path in ("team", "card/model"))
    np.testing.assert_equal(published, acted)

    card = ModelCard.load("card/README.md")
    assert len(card.data.eval_results) == len(AGENTS)
    assert tmp_path.name not in card.content
    assert "'prices': 'PATH/prices.csv'" in block("python")
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    harmless = {"h1", "h2", "p", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) == harmless
    assert page.count("<h1>") == 1
    assert "<td>Return of <code>&lt;img src=x&gt;|[a](b)</code></td>" in page


def costly():
    return Game(inform=lambda game, agent: {"<b>cost": 2.0})


def test_a_card_shows_the_envs_numbers(make_model):
    make_model(costly()).save("team")
    assert main(["card", "team.zip", "--env", f"{__name__}:costly", "--episodes", "1", "--no-film"]) == 0
    assert "| Mean sum of the info `<b>cost` | 10 | 10 |" in Path("card/README.md").read_text("utf-8")


def test_a_leagues_models_are_cleaned_too(tmp_path):
    league = League(IDQN, "batched/tictactoe", tensorboard_log=str(tmp_path / "tb"), buffer_size=50).learn(8)
    side = league.model_for(league.agents[0])[0]
    side.tensorboard_log = str(tmp_path)
    side.sample = np.full(100, MARK)
    league.save("league")
    assert holds_steps("league.zip")
    flags = ["--env", "batched/tictactoe", "--episodes", "2", "--no-film", "--attributes", "drop"]
    assert main(["card", "league.zip", *flags]) == 0
    assert not holds_steps("card/model.zip")
    assert not holds("card/model.zip", tmp_path.name.encode())
    assert "samples its actions. The sides are opposed" in Path("card/README.md").read_text("utf-8")


def test_the_user_decides_about_attributes_of_their_own(make_model, capsys):
    model = make_model(game())
    model.sample = np.full(100, MARK)
    model.save("team")
    command = ["card", "team.zip", "--env", GAME, "--episodes", "1", "--no-film"]
    assert main(command) == 1
    assert "'sample'" in capsys.readouterr().err
    assert not Path("card").exists()
    for choice in ("drop", "keep"):
        assert main([*command, "--attributes", choice, "-o", choice]) == 0
        assert holds_steps(f"{choice}/model.zip") == hasattr(load(f"{choice}/model"), "sample") == (choice == "keep")


def test_a_model_from_logs_gets_a_card_without_its_logs_or_scores(make_model):
    make_model(record_demonstrations("random", game(), 3)).learn_offline(2).save("team")
    assert holds_steps("team.zip")
    assert main(["card", "team.zip"]) == 0
    assert not holds_steps("card/model.zip")
    assert "has not been scored" in Path("card/README.md").read_text("utf-8")


def test_a_bare_checkpoint_names_its_env_unless_that_imports_code(make_model, monkeypatch, capsys):
    make_model("batched/simple_spread").save("team")
    cases = {None: "Add --env", "planted:env": "imports code", "MyEnv": "Add --env", "batched/simple_spread": ""}
    for name, message in cases.items():
        monkeypatch.setattr(MADDPG, "env_name", property(lambda _, name=name: name, lambda *_: None), raising=False)
        assert main(["card", "team.zip", "--episodes", "1", "--no-film"]) == (1 if message else 0)
        assert message in capsys.readouterr().err
    assert "on `batched/simple_spread`" in Path("card/README.md").read_text("utf-8")


def test_a_folder_with_files_is_left_alone(capsys):
    Path("card").mkdir()
    Path("card/README.md").write_text("Mine")
    assert main(["card", "--zoo"]) == 1
    assert "no empty folder" in capsys.readouterr().err
    assert Path("card/README.md").read_text() == "Mine"


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("/home/me/my data/prices.csv", "PATH/prices.csv"),
        ("/home/me", "PATH"),
        ("~/maps", "PATH"),
        (r"C:\Users\me\map.json", "PATH/map.json"),
        (r"\\server\share", "PATH"),
        ("--map=/home/me/a.xml", "--map=PATH/a.xml"),
        ("sqlite:////home/me/a.db", "sqlite:PATH/a.db"),
        ("batched/simple_spread", "batched/simple_spread"),
        ("maps/small/a.xml", "maps/small/a.xml"),
        ("/cmd_vel", "/cmd_vel"),
    ],
)
def test_what_counts_as_a_path(text, published):
    assert without_paths({"key": [text]}) == {"key": [published]}
