"""``sb3-marl report``"""

import base64
import io
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure
from PIL import Image

from sb3_marl import make_vec_env, zoo
from sb3_marl.cli import main
from sb3_marl.diagnostics.history import History
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import play_as_in, with_random_team, with_stand_ins
from sb3_marl.experiments.report.page import report_page
from tests.games import Game, team
from tests.helpers.experiments import allow_no_episode_longer_than_usual

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

HOSTILE = "\"'></svg></title><script>alert(1)</script><img src=x onerror=alert(2)>$\\nonsense${{ 7 * 7 }}"
ENV = f"{__name__}:Painted"
OUR_TAGS = "html head meta title style body h1 h2 h3 p div figure figcaption span i img table tr th td"


class Painted(Game):
    def __init__(self, render_mode=None, failure=None, note=None):
        super().__init__(team(HOSTILE, "b"), inform=lambda game, agent: {HOSTILE: 2.0, "load": game.t})
        self.render_mode = render_mode
        self.failure = failure

    def render(self):
        if self.failure:
            raise RuntimeError(self.failure)
        return np.full((8, 8, 3), 50 * self.t, np.uint8)


class Endless(Game):
    def __init__(self, **_):
        super().__init__(length=np.inf)

    def step(self, actions):
        assert self.t < 500, "Nobody has given up."
        return super().step(actions)


class Page(HTMLParser):
    """Also checks that the page holds nothing but our own elements, and refers to no other file."""

    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.charts = []
        self.films = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        assert tag in OUR_TAGS.split()
        assert not [name for name in attrs if name.startswith("on") or "href" in name]
        if tag != "img":
            return
        kind, content = attrs["src"].split(",")
        if kind == "data:image/gif;base64":
            self.films.append(Image.open(io.BytesIO(base64.b64decode(content))))
        else:
            assert kind == "data:image/svg+xml;base64"
            assert re.search(rb"<svg.*<path", base64.b64decode(content), re.DOTALL)
            assert not re.search(rb"script|\bnan\b|\binf\b", base64.b64decode(content))
            self.charts.append(attrs["alt"])

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    flags = ["-n", "120", "--eval-freq", "40", "--eval-episodes", "2", "-params", "n_steps:20", "n_epochs:1"]
    assert main(["train", "--algo", "mappo", "--env", ENV, "--seed", "0", "-f", str(folder), *flags]) == 0
    return RunFolder.within(folder)[0]


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder.at(shutil.copytree(trained.path, tmp_path / "run"))


@pytest.fixture
def brief_run(run):
    """Each chart takes time to draw."""
    run.progress.write_text("timesteps,ep_rew_mean,rollout/ep_len_mean,train/value_loss\n120,5,5,1\n")
    run.evaluations.unlink()
    return run


def report(run, *flags):
    assert main(["report", str(run.path), "--episodes", "2", *flags]) == 0
    return Page(run.path / "report.html")


def test_the_page_has_every_part(run):
    page = report(run, "--env", ENV)
    expected = {"Training, mean over agents", "Evaluation, mean over agents", "b", "load", "train/value_loss"}
    assert expected | {"Share of continuous actions at a bound"} <= set(page.charts)
    assert "random team" in page.text
    assert "n_steps20" in page.text
    assert "Left out" not in page.text
    assert [film.n_frames for film in page.films] == [15]


def test_a_team_with_messages_is_also_scored_muted(brief_run):
    shutil.copy(zoo.teams.path_of("ippo", "traffic_junction"), brief_run.model)
    page = report(brief_run, "--env", "batched/traffic_junction", "--env-kwargs", "level:medium", "--episodes", "8")
    assert "this runwith its messages mutedrandom" in page.text
    heard, muted = map(int, re.search(r"successes(\d+)%(\d+)%", page.text).groups())
    assert heard > muted + 50


def test_an_env_that_imports_code_is_only_built_on_request(brief_run, monkeypatch):
    monkeypatch.setattr(Painted, "__init__", lambda *args, **kwargs: pytest.fail("The env was built."))
    page = report(brief_run)
    assert "If you trust it, pass it as --env" in page.text
    assert "train/value_loss" in page.charts
    assert not page.films


def test_a_failure_to_render_only_costs_the_film(brief_run):
    page = report(brief_run, "--env", ENV, "--env-kwargs", "failure:no paint")
    assert "Left out: the film. no paint" in page.text
    assert "random team" in page.text


def test_an_episode_that_does_not_end_only_costs_the_random_team(brief_run, monkeypatch):
    allow_no_episode_longer_than_usual(monkeypatch)
    page = report(brief_run, "--env", f"{__name__}:Endless")
    # The run's own episodes have 5 steps.
    assert "Left out: a random team's return. An episode has not ended after 50 steps" in page.text
    assert "train/value_loss" in page.charts


def test_users_text_stays_text(run):
    run.describe({"algo": HOSTILE, "env": HOSTILE, "seed": HOSTILE, HOSTILE: 1}, {"env_kwargs": {"note": HOSTILE}})
    quoted = HOSTILE.replace('"', '""')
    names = [f"{prefix}/{quoted}" for prefix in ("env", "ep_rew", "actions/std", "values/predicted")]
    header = ",".join(f'"{name}"' for name in ["timesteps", "values/largest_return", *names])
    run.progress.write_text(header + "".join(f"\n{step},1,1,1,1,999" for step in range(1, 7)) + "\n")
    page = report(run)
    assert page.charts.count(HOSTILE) == 2
    assert f"Runaway valuesThe critic of {HOSTILE} expects" in page.text
    assert f"{HOSTILE} on {HOSTILE}" in page.text


def test_a_folder_with_only_returns_and_half_a_line(run, capsys):
    rows = "".join(f"{1000 * row},1,5,5,5\n" for row in range(1, 21))
    run.progress.write_text(f"timesteps,seconds,ep_rew_mean,ep_rew/a,ep_rew/b\n{rows}21000,1")
    run.evaluations.unlink()
    page = report(run, "--env", ENV)
    assert page.charts == ["Training, mean over agents"]
    assert "has recorded only returns" in page.text
    assert "No better than random: A random team gets 5 " in capsys.readouterr().out


def test_a_run_that_has_only_just_begun(run):
    for path in (run.progress, run.evaluations, run.model):
        path.unlink()
    page = report(run, "--env", ENV)
    assert not page.charts
    assert "0 of 120 timesteps" in page.text
    assert "has saved no model yet" in page.text


def test_bad_input_is_refused(run, tmp_path, capsys):
    def error(*words):
        assert main(["report", *map(str, words)]) == 1
        return capsys.readouterr().err

    assert "holds no runs" in error(tmp_path / "nowhere")
    assert "is a folder" in error(run.path, "-o", tmp_path)
    (run.path / "report.html").symlink_to(run.model)
    assert "is a link" in error(run.path)
    run.evaluations.write_text("junk")
    assert "evaluations.npz is not as" in error(run.path, "-o", tmp_path / "page.html")
    with run.evaluations.open("wb") as file:
        np.save(file, [1])
    assert "evaluations.npz is not as" in error(run.path, "-o", tmp_path / "page.html")
    run.progress.write_text("timesteps,seconds\n1\n")
    assert "progress.csv: line 2 has 1 cells, for 2 columns" in error(run.path, "-o", tmp_path / "page.html")


def test_a_stand_in_plays_only_for_the_agent_that_never_varies():
    def game():
        return Game(team("a", "b", action=spaces.Discrete(2)), pay=lambda game, agent: float(game.actions[agent]))

    def always_one(observations):
        return dict.fromkeys(observations, 1)

    shares = {"actions/commonest/a": np.ones(1), "actions/commonest/b": np.full(1, 0.5)}
    history = History({"timesteps": np.ones(1), **shares})
    history = with_random_team(history, play_as_in(history, "random", make_vec_env(game)))
    gains = with_stand_ins(history, always_one, make_vec_env(game)).stand_in_gains
    # Random actions lose half of 5, for one of two agents.
    assert history.random_returns.mean() == pytest.approx(2.5, abs=0.3)
    assert {agent: values.mean() for agent, values in gains.items()} == pytest.approx({"a": -1.25}, abs=0.2)


def test_a_chart_skips_missing_points_and_has_a_band_of_two_standard_errors(run, monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: drawn.extend(figure.axes))
    columns = {"timesteps": np.array([0, 500, 1000.0]), "rollout/ep_len_mean": np.array([8, np.nan, 10])}
    history = History(columns, evaluation_timesteps=np.array([2000.0]), evaluations=np.array([[1.0, 5.0]]))
    report_page(run, history, {}, None, [])
    evaluations, lengths = drawn
    # The standard error of 1 and 5 is 2.
    assert evaluations.lines[0].get_xydata().tolist() == [[2000, 3]]
    assert evaluations.dataLim.intervaly.tolist() == pytest.approx([-1, 7])
    assert lengths.lines[0].get_xydata().tolist() == [[0, 8], [1000, 10]]
    assert lengths.get_ylim()[0] <= 0
    assert [label.get_text() for label in lengths.get_xticklabels()] == ["0", "500", "1k", "1.5k", "2k"]


def test_a_chart_takes_flat_tiny_and_huge_values(run):
    values = [[0, 0], [7, 7], [1e-320, 0], [-9e299, 9e299], [1e9, 1e9 + 1e-6], [np.inf, 1], [1.79e308, 1]]
    columns = {f"env/{number}": np.array(pair, float) for number, pair in enumerate(values)}
    page = report_page(run, History({"timesteps": np.array([1.0, 2.0]), **columns}), {}, None, [])
    (run.path / "report.html").write_text(page, "utf-8")
    assert Page(run.path / "report.html").charts == list("0123456")
