"""The code in the README, the docs and the examples runs, with its training cut short."""

import inspect
import re
import runpy
import shlex
import sys
import tomllib
from functools import cache, partialmethod
from pkgutil import resolve_name

import pytest
from stable_baselines3 import PPO

import sb3_marl
from sb3_marl import evaluate_agents
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.cli import main, sweep
from sb3_marl.experiments.runs import Run
from sb3_marl.extend import OffPolicyLearner, OnPolicyLearner
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning
from sb3_marl.networks.entities.layers import LAYERS
from tests.helpers import ROOT
from tests.processes import run_forked
from tools.argument_tables import END, arguments_of, with_fresh_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: Flags that cut each command short.
BRIEF = {
    "train": "--eval-episodes 1",
    "eval": "--episodes 1",
    "report": "--episodes 2",
    "enjoy": "-n 2",
    "card": "--episodes 1 --no-film",
    "check": "-n 30",
    "sweep": "--episodes 1",
    "tune": "--n-trials 1 --eval-episodes 1",
    "tournament": "--episodes 4",
}


def shorten_training(monkeypatch, n_steps):
    """Cut every run to ``n_steps`` steps of its ``VecEnv``, with updates among them, and play few episodes."""

    def shorten(family, **settings):
        def short(model, total_timesteps, *args, learn=family.learn, **kwargs):
            vars(model).update(settings)
            return learn(model, min(total_timesteps, n_steps * model.n_envs), *args, **kwargs)

        monkeypatch.setattr(family, "learn", short)

    def evaluate_briefly(model, env, n_eval_episodes=10, *args, **kwargs):
        return evaluate_agents(model, env, min(n_eval_episodes, 2), *args, **kwargs)

    shorten(OffPolicyLearner, learning_starts=1, gradient_steps=1, batch_size=4)
    shorten(OnPolicyLearner, n_steps=2, n_epochs=1)
    shorten(sb3_marl.League)
    shorten(sb3_marl.MixedTeams)
    monkeypatch.setattr(
        PPO,
        "learn",
        partialmethod(lambda model, _, *args, learn, **kwargs: learn(model, 0, *args, **kwargs), learn=PPO.learn),
    )
    monkeypatch.setattr(sb3_marl, "evaluate_agents", evaluate_briefly)
    monkeypatch.setattr(OffPolicyLearner, "default_n_updates", lambda _: 2)
    monkeypatch.setitem(sb3_marl.evaluate_offline.__kwdefaults__, "n_updates", 2)
    monkeypatch.setitem(behavior_cloning.__kwdefaults__, "gradient_steps", 2)
    monkeypatch.setitem(inspect.unwrap(GAILRewardWrapper.__init__).__kwdefaults__, "cloning_steps", 2)
    monkeypatch.setattr(Run, "n_timesteps", property(lambda run: n_steps * run.settings.get("n_envs", 1)))
    # Other processes would not be cut short.
    monkeypatch.setattr(sweep, "in_processes", lambda jobs, _: ((n, job.carry_out(bool)) for n, job in enumerate(jobs)))


@pytest.fixture
def short_runs(monkeypatch, tmp_path, request):
    shorten_training(monkeypatch, 26 if "experiments" in request.node.name else 3)  # A curve needs a whole episode.
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_hold(page, tmp_path):
    text, names = page.read_text("utf-8"), {"__name__": "page"}
    for language, code in re.findall(r"(?ms)^```(python|yaml|sh)\n(.*?)^```", text):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            name = code.split()[1]  # Its first line is a comment with its name.
            (tmp_path / name).write_text(code.replace("seeds: [0, 1, 2]", "seeds: [0]"))
        else:
            for _, command, *flags in (
                shlex.split(line, comments=True) for line in re.findall(r"(?m)^sb3-marl .*", code)
            ):
                assert main([command, *flags, *BRIEF.get(command, "").split()]) == 0
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_public_name_has_a_docstring_in_the_reference():
    modules = [
        sb3_marl,
        sb3_marl.buffers,
        sb3_marl.callbacks,
        sb3_marl.extend,
        sb3_marl.imitation,
        sb3_marl.noise,
        sb3_marl.runtime,
        sb3_marl.tasks,
        sb3_marl.tracking,
        sb3_marl.wrappers,
        sb3_marl.zoo,
    ]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    entries = [resolve_name(path) for path in re.findall(r"(?m)^::: (\S+)$", reference)]
    left_out = {name for name, value in public.items() if not any(value is known for known in (*entries, *modules))}
    assert left_out == {"__version__"}
    # Python makes one up from the signature of a dataclass or a named tuple.
    assert [entry for entry in entries if callable(entry) and re.match(r"$|\w+\(", entry.__doc__ or "")] == []


def table_rows(text):
    """The name in the first cell and the text of the last, for each row of a page's tables."""
    return set(re.findall(r"(?m)^\| `(\w+)` \|.*(?<!\\)\| (.+) \|$", text))


def undocumented_arguments(owner, rows):
    """Those that no row explains with this owner's own description. A mention, or a namesake's row, is not enough."""
    arguments = arguments_of(owner).items()
    return [name for name, argument in arguments if (name, argument.description.replace("|", r"\|")) not in rows]


def test_every_argument_has_a_row_that_explains_it():
    rows = table_rows("".join(with_fresh_tables(page.read_text("utf-8")) for page in PAGES))
    policies = [policy for algorithm in ALGORITHMS.values() for policy in algorithm.policy_aliases.values()]
    owners = [*ALGORITHMS.values(), *policies, GAILRewardWrapper, sb3_marl.buffers.PrioritizedReplayBuffer]
    missing = {owner: undocumented_arguments(owner, rows) for owner in owners}
    assert {owner: names for owner, names in missing.items() if names} == {}

    class Extended(sb3_marl.MADDPG):
        clip_range: float = sb3_marl.extend.setting(0.1, "MAPPO has a row for another setting of this name.")

    assert undocumented_arguments(Extended, rows) == ["clip_range"]


def test_every_entity_layer_has_a_row():
    assert set(LAYERS) <= {name for name, _ in table_rows((ROOT / "docs/entities.md").read_text("utf-8"))}


def test_the_tables_of_arguments_are_fresh():
    texts = {page.name: page.read_text("utf-8") for page in PAGES}
    stale = [name for name, text in texts.items() if with_fresh_tables(text) != text]
    assert stale == [], "Run `make tables`."


def test_a_changed_default_makes_a_table_stale(monkeypatch):
    page = (ROOT / "docs/maddpg.md").read_text("utf-8")
    monkeypatch.setattr(sb3_marl.MATD3, "policy_delay", 7)
    added_lines = set(with_fresh_tables(page).splitlines()) - set(page.splitlines())
    assert [line.split(" | ")[:2] for line in added_lines] == [["| `policy_delay`", "`7`"]]


def test_a_table_without_its_end_is_refused():
    """Otherwise the text up to the next table's end would be lost."""
    page = (ROOT / "docs/maddpg.md").read_text("utf-8")
    with pytest.raises(ValueError, match="must be followed by"):
        with_fresh_tables(page.replace(END, "", 1))


def test_the_concepts_page_shows_what_its_model_prints(capsys):
    page = (ROOT / "docs/concepts.md").read_text("utf-8")
    code, printed = re.search(r"(?s)```python\n(.*?)```\n\n```text\n(.*?)```", page).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed


@pytest.fixture(scope="module")
def sources():
    """The package's code, by module."""
    paths = (ROOT / "sb3_marl").rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8") for path in paths}


source_of = cache(inspect.getsource)


def has_member(cls, name):
    own_bases = [base for base in cls.__mro__ if base.__module__.startswith("sb3_marl")]
    return hasattr(cls, name) or any(re.search(rf"self\.{name}\b", source_of(base)) for base in own_bases)


def is_in_the_code(citation, sources):
    """Whether a path, a make target, a class's member or a name exists. Shapes and other phrases pass."""
    if citation.startswith("make "):
        return f"\n{citation.split()[1]}:" in (ROOT / "Makefile").read_text("utf-8")
    if re.search(r"/|\.(py|toml|md)$", citation):
        path = citation.split()[-1]
        return (ROOT / path).exists() or (ROOT / "sb3_marl" / path).exists()
    if re.fullmatch(r"\w+\.\w+", citation):
        owner, member = citation.split(".")
        if owner == "model":
            return has_member(sb3_marl.MADDPG, member) or has_member(sb3_marl.MAPPO, member)
        modules = [module for module, code in sources.items() if re.search(rf"\nclass {owner}\b", code)]
        return any(has_member(resolve_name(f"{module}:{owner}"), member) for module in modules)
    if re.fullmatch(r'\w+|"[\w.]+"', citation):
        whole_word = rf"(?<!\w){re.escape(citation)}(?!\w)"
        return any(citation in code and re.search(whole_word, code) for code in sources.values())
    return True


def test_what_the_developer_guide_cites_exists(sources):
    page = (ROOT / "docs/developer-guide.md").read_text("utf-8")
    citations = set(re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", page)))
    assert {"Updater.step", "training/collector.py", "make test", "read_form"} <= citations
    assert [citation for citation in citations if not is_in_the_code(citation, sources)] == []
    for wrong in ("Updater.descend", "Judge.step", "model.worlds", "training/worlds.py", "make coffee", "front_ends"):
        assert not is_in_the_code(wrong, sources), wrong


def test_the_developer_guide_has_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    enforced = [set(re.findall(r"\w+", layer)) - {"version"} for layer in contracts[0]["layers"]]
    section = (ROOT / "docs/developer-guide.md").read_text("utf-8").split("## The layers")[1].split("##")[0]
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", section)
    assert [set(re.findall(r"`(\w+)[/.]", cell)) for cell in first_cells] == enforced


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text("utf-8")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} - linked == set()


def test_the_site_builds_without_a_warning(tmp_path):
    run_forked("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    reference = (tmp_path / "reference.html").read_text("utf-8")
    assert "Write a checkpoint" in reference
    assert "Train on another env" in reference
    assert 'id="sb3_marl.QMIX.update_is_due"' not in reference
    for algorithm in ALGORITHMS.values():
        section = reference.split(f'<h3 id="sb3_marl.{algorithm.__name__}"')[1].split("<h3")[0]
        described = re.findall(r"<b><code>(\w+)</code></b>", section)
        assert {"policy", "env", *algorithm.SETTINGS} <= set(described), algorithm


@pytest.mark.parametrize(
    ("script", "flags", "printed"),
    [
        ("demo.py", ["--episodes", "1"], "Wrote logs/demo/spread.gif"),
        ("imitate.py", [], "its imitator"),
        ("learned_optimizer.py", ["--runs", "1"], "winner"),
    ],
)
@pytest.mark.usefixtures("short_runs")
def test_examples(script, flags, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *flags])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert printed in capsys.readouterr().out
