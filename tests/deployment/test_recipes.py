"""The examples that hand over to other tools, each in a process of its own."""

from sb3_marl import MADDPG, evaluate_agents, load, make_vec_env, zoo
from sb3_marl.cli import main
from tests.helpers import ROOT, run_python
from tests.helpers.training import n_updates
from tests.processes import run_forked

WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_an_exported_team_plays_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "--zoo", "--env", "simple_spread", "--team"]) == 0
    printed = run_python("-c", WITHOUT_TORCH, ROOT / "examples/onnx_team.py", "--episodes", "2", cwd=tmp_path)
    env = make_vec_env("mpe/simple_spread-v4", env_kwargs={"continuous_actions": True})
    assert printed.split()[-1] == f"{evaluate_agents(zoo.load('maddpg', 'simple_spread'), env, 2, seed=0).mean:.2f}"


def test_rl_zoos_train_runs_our_algorithm(tmp_path):
    flags = "--algo maddpg --env Spread-v0 -n 80 --eval-freq 40 --eval-episodes 1"
    flags += " --env-kwargs N:2 -params learning_starts:40"
    settings = ["--conf-file", ROOT / "examples/rl_zoo_settings.yml", "-f", tmp_path]
    run_forked(ROOT / "examples/rl_zoo_train.py", *flags.split(), *settings)
    model = load(run := tmp_path / "maddpg/Spread-v0_1")
    assert (type(model), model.agents, model.num_timesteps, n_updates(model)) == (
        MADDPG,
        ["agent_0", "agent_1"],
        80,
        10,
    )
    assert (run / "best_model.zip").is_file()
    assert main(["eval", str(run), "--env", "batched/simple_spread", "--episodes", "1"]) == 0
