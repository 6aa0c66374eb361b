"""The code in the README, the docs and the examples runs, with its training cut short."""

import re
import runpy
import shlex
import sys
from functools import partialmethod

import pytest
from stable_baselines3 import PPO

import sb3_marl
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.cli import main, sweep
from sb3_marl.experiments.runs import Run
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning
from sb3_marl.networks.entities.layers import LAYERS
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.utils.validation import keyword_defaults
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BRIEF = {"eval": "--episodes 1", "enjoy": "-n 2", "check": "-n 30", "sweep": "--episodes 1", "tune": "--n-trials 1"}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch, tmp_path, request):
    n_steps = 26 if "experiments" in request.node.name else 3  # A curve needs a whole episode.

    def shorten(family, **settings):
        def short(model, total_timesteps, *args, learn=family.learn, **kwargs):
            vars(model).update(settings)
            return learn(model, min(total_timesteps, n_steps * model.n_envs), *args, **kwargs)

        monkeypatch.setattr(family, "learn", short)

    shorten(OffPolicyLearner, learning_starts=1, gradient_steps=1, batch_size=4)
    shorten(sb3_marl.MAPPO, n_steps=2, n_epochs=1)
    monkeypatch.setattr(
        PPO,
        "learn",
        partialmethod(lambda model, _, *args, learn, **kwargs: learn(model, 0, *args, **kwargs), learn=PPO.learn),
    )
    monkeypatch.setitem(behavior_cloning.__kwdefaults__, "gradient_steps", 2)
    monkeypatch.setattr(Run, "n_timesteps", property(lambda run: n_steps * run.settings.get("n_envs", 1)))
    # Other processes would not be cut short.
    monkeypatch.setattr(sweep, "in_processes", lambda jobs, _: ((n, job.carry_out(bool)) for n, job in enumerate(jobs)))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_hold(page, tmp_path):
    text, names = page.read_text("utf-8"), {"__name__": "page"}
    for language, code in re.findall(r"(?ms)^```(python|yaml|sh)\n(.*?)^```", text):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)  # Its first line is a comment with its name.
        else:
            for _, command, *flags in (
                shlex.split(line, comments=True) for line in re.findall(r"(?m)^sb3-marl .*", code)
            ):
                assert main([command, *flags, *BRIEF.get(command, "").split()]) == 0
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_public_name_and_argument_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    modules = [
        sb3_marl,
        sb3_marl.buffers,
        sb3_marl.callbacks,
        sb3_marl.imitation,
        sb3_marl.noise,
        sb3_marl.tasks,
        sb3_marl.wrappers,
        sb3_marl.zoo,
    ]
    names = [name for module in modules for name in module.__all__]
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    described = set(re.findall(r"(?m)^::: .*\.(\w+)$", reference)) | {
        module.__name__.split(".")[-1] for module in modules
    }
    assert set(names) - described == {"DDPG", "__version__"}
    policies = [policy for algorithm in ALGORITHMS.values() for policy in algorithm.policy_aliases.values()]
    owners = [*ALGORITHMS.values(), *policies, GAILRewardWrapper, sb3_marl.buffers.PrioritizedReplayBuffer]
    names = {*names, *(name for owner in owners for name in keyword_defaults(owner)), *LAYERS}
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []


def test_the_site_builds_without_a_warning(tmp_path):
    run_python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert "Write a checkpoint" in (tmp_path / "reference.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("script", "flags", "printed"),
    [
        ("demo.py", ["--episodes", "1"], "Wrote logs/demo/spread.gif"),
        ("imitate.py", [], "its imitator"),
        ("learned_optimizer.py", ["--runs", "1"], "winner"),
    ],
)
def test_examples(script, flags, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *flags])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert printed in capsys.readouterr().out
