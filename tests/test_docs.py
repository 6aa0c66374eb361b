"""The code in the README, the docs and the examples runs, with its training cut short."""

import re
import runpy
import shlex
import sys

import pytest

import sb3_marl
from sb3_marl.base.off_policy import OffPolicyTeamAlgorithm
from sb3_marl.checks import keyword_defaults
from sb3_marl.cli import main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def short_runs(monkeypatch, tmp_path):
    learn = OffPolicyTeamAlgorithm.learn

    def short(model, total_timesteps, *args, **kwargs):
        model.learning_starts, model.gradient_steps, model.batch_size = 1, 1, 4
        return learn(model, min(total_timesteps, 3 * model.n_envs), *args, **kwargs)

    monkeypatch.setattr(OffPolicyTeamAlgorithm, "learn", short)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_hold(page, tmp_path):
    text, names = page.read_text("utf-8"), {"__name__": "page"}
    for language, code in re.findall(r"(?ms)^```(python|yaml|sh)\n(.*?)^```", text):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            (tmp_path / "settings.yml").write_text(code)
        else:
            for _, command, *flags in (
                shlex.split(line, comments=True) for line in re.findall(r"(?m)^sb3-marl .*", code)
            ):
                brief = {"eval": ["--episodes", "1"], "enjoy": ["-n", "2"], "check": ["-n", "30"]}.get(command, [])
                assert main([command, *flags, *brief]) == 0
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_public_name_and_argument_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    modules = [sb3_marl, sb3_marl.buffers, sb3_marl.noise, sb3_marl.tasks, sb3_marl.wrappers, sb3_marl.zoo]
    names = [name for module in modules for name in module.__all__]
    names += [*keyword_defaults(sb3_marl.MADDPG), *keyword_defaults(sb3_marl.MADDPG.policy_aliases["MlpPolicy"])]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []


@pytest.mark.parametrize(
    ("script", "flags", "printed"),
    [
        ("demo.py", ["--episodes", "1"], "Wrote logs/demo/spread.gif"),
        ("learned_optimizer.py", ["--runs", "1"], "winner"),
    ],
)
def test_examples(script, flags, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *flags])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert printed in capsys.readouterr().out
