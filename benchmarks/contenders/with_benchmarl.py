import tempfile
from typing import Any

import torch as th
from benchmarl.algorithms import MaddpgConfig
from benchmarl.environments import VmasTask
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from mpe2 import simple_spread_v4
from torchrl.envs import PettingZooWrapper

from benchmarks.contenders import N_STEPS, N_UPDATES, STEPS_PER_UPDATE, TRAINING_BATCH, Work, serve

SCRATCH = tempfile.TemporaryDirectory()


class Mpe2Spread(PettingZooClass):
    """BenchMARL's own task looks for MPE in PettingZoo, where it no longer is."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Any:
        def make() -> PettingZooWrapper:
            env = simple_spread_v4.parallel_env(continuous_actions=True, **self.config)
            return PettingZooWrapper(env, return_state=True, seed=seed, device=device)

        return make


def _experiment(env: str, n_envs: int, n_agents: int, batch_size: int, steps_per_round: int) -> Experiment:
    config, algorithm = ExperimentConfig.get_from_yaml(), MaddpgConfig.get_from_yaml()
    config.share_policy_params = algorithm.share_param_critic = False
    config.evaluation = config.render = config.create_json = config.clip_grad_norm = False
    config.loggers, config.save_folder, config.evaluation_interval = [], SCRATCH.name, steps_per_round
    config.off_policy_n_envs_per_worker, config.off_policy_collected_frames_per_batch = n_envs, steps_per_round
    config.off_policy_train_batch_size, config.off_policy_memory_size = batch_size, 100_000
    task = Mpe2Spread("SIMPLE_SPREAD", {"N": n_agents, "max_cycles": 25})
    if env != "mpe2":
        task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
        task.config["max_steps"] = 25
    model = MlpConfig(num_cells=[64, 64], layer_class=th.nn.Linear, activation_class=th.nn.ReLU)
    return Experiment(task, algorithm, model, 0, config)


def _store(experiment: Experiment, batch: Any) -> None:
    (group,) = experiment.group_map
    batch = experiment.algorithm.process_batch(group, batch.detach().exclude(*experiment._get_excluded_keys(group)))
    experiment.replay_buffers[group].extend(batch.reshape(-1))


def _update(experiment: Experiment, n_updates: int) -> int:
    (group,) = experiment.group_map
    return len([experiment._optimizer_loop(group) for _ in range(n_updates)])


def update(n_agents: int, batch_size: int) -> Work:
    experiment = _experiment("mpe2", 1, n_agents, batch_size, 100)
    batch = next(iter(experiment.collector))
    for _ in range(11):
        _store(experiment, batch)
    return lambda: _update(experiment, N_UPDATES)


def train(env: str, n_envs: int) -> Work:
    """The steps of BenchMARL's loop, without its logs."""
    experiment = _experiment(env, n_envs, 3, TRAINING_BATCH, N_STEPS)
    batches = iter(experiment.collector)

    def work() -> int:
        _store(experiment, next(batches))
        _update(experiment, N_STEPS // STEPS_PER_UPDATE)
        experiment.collector.update_policy_weights_()
        return N_STEPS

    return work


if __name__ == "__main__":
    serve(update, train)
