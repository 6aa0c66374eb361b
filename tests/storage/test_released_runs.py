"""The files of whole runs, which ``make_run_fixtures`` has written, open whole, act the same and resume."""

import json
import shutil

import pytest

from sb3_marl import IDDPG, load
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder, timesteps_in
from sb3_marl.imitation import GAILRewardWrapper
from tests.helpers import finite, same_weights, weights
from tests.helpers.buffers import stored
from tests.helpers.imitation import gail_steps
from tests.helpers.training import n_updates
from tests.storage.make_fixtures import FOLDER, RELEASED_VERSIONS
from tests.storage.make_run_fixtures import (
    COMMAND_STEPS,
    MODELS,
    ON_TWO_RANKS,
    STOPPED_AT,
    answers,
    discriminator_logits,
    imitating,
    road,
    spread,
    stored_rewards,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=RELEASED_VERSIONS)
def folder(request):
    return FOLDER / f"v{request.param}"


@pytest.fixture
def expected(folder):
    return json.loads((folder / "runs.json").read_text())


def assert_resumes(model, n_timesteps):
    """In so few steps, a model only makes an update if its saved buffer has come back."""
    before, updates = weights(model), n_updates(model)
    model.learn(n_timesteps, reset_num_timesteps=False)
    assert n_updates(model) > updates > 0
    assert not same_weights(before, model)
    assert finite(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_it_did_and_resumes(folder, expected, name):
    model = load(folder / name, MODELS[name][1]())
    assert answers(model) == pytest.approx(expected[name], abs=1e-4)
    assert_resumes(model, 4)


def test_a_packed_buffer_holds_every_cars_rewards(folder):
    apart = IDDPG("MlpPolicy", road(), policy_groups="shared", buffer_size=24)
    apart.load_replay_buffer(folder / "packed_buffer")
    for model in (apart, load(folder / "packed", road())):
        batch = stored(model)
        acting = batch.observations.counted.T.bool()
        rewards = [sorted(step[acts].tolist()) for step, acts in zip(batch.rewards.T, acting, strict=True)]
        assert rewards == ([[3, 9], [3, 9], [9, 30], [9, 30]] * 6)[:22]


def test_an_ensemble_judges_as_it_did(folder, expected):
    apart = GAILRewardWrapper.load(folder / "ensemble", spread(continuous=True))
    for wrapper in (apart, load(folder / "ensemble_model", imitating()).env):
        assert (wrapper.discriminators, gail_steps(wrapper)) == ("ensemble", 22)
        assert discriminator_logits(wrapper) == pytest.approx(expected["ensemble"], abs=1e-4)


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_a_file_of_two_ranks_opens_in_one_process(folder, name):
    """``tests/distributed`` opens it on two ranks."""
    expected = json.loads((folder / "rank_0.json").read_text())[name]
    model = load(folder / name, spread())
    assert answers(model) == pytest.approx(expected["answers"], abs=1e-4)
    assert stored_rewards(model) == pytest.approx(expected["rewards"])
    assert_resumes(model, 4)


def test_the_commands_read_and_resume_run_folders(folder, expected, tmp_path):
    runs = RunFolder.within(shutil.copytree(folder / "runs", tmp_path / "runs"))
    assert [timesteps_in(run.latest_save()) for run in runs] == [COMMAND_STEPS, STOPPED_AT]
    for run in runs:
        for file, numbers in zip((run.latest_save(), run.best_model), expected[run.path.name], strict=True):
            assert answers(load(file)) == pytest.approx(numbers, abs=1e-4)
    assert main(["report", str(runs[0].path)]) == 0

    stopped = runs[1]
    rows = stopped.progress.read_text().splitlines()[1:]
    assert main(["train", "--resume", str(stopped.path)]) == 0
    assert timesteps_in(stopped.model) == COMMAND_STEPS
    assert n_updates(load(stopped.model)) == n_updates(load(runs[0].model))
    assert len(stopped.progress.read_text().splitlines()[1:]) > len(rows) > 0
