"""RL Zoo's own ``train``, with our algorithms and envs. It takes RL Zoo's flags, and needs ``pip install rl_zoo3``.

python examples/rl_zoo_train.py --algo maddpg --env Spread-v0 --conf-file examples/rl_zoo_settings.yml
"""

import gymnasium
import rl_zoo3.train
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager

import sb3_marl

#: RL Zoo only takes Gymnasium ids, so each team's env gets one to stand for it.
TEAM_ENVS = {"Spread-v0": "batched/simple_spread", "Tag-v0": "mpe/simple_tag-v4"}


class TeamManager(ExperimentManager):
    def create_envs(self, n_envs, eval_env=False, no_log=False):
        name = TEAM_ENVS.get(self.env_name.gym_id)
        if name is None:
            return super().create_envs(n_envs, eval_env, no_log)
        env_kwargs = {**self.env_kwargs, **self.eval_env_kwargs} if eval_env else self.env_kwargs
        # Evaluation must not replay the training episodes.
        seed = self.seed + 1_000_000 if eval_env else self.seed
        return sb3_marl.make_vec_env(name, n_envs, seed, env_kwargs)


if __name__ == "__main__":
    for name in ("MADDPG", "MATD3", "IDDPG", "ITD3", "MASAC", "ISAC", "MAPPO", "IPPO", "IDQN", "VDN", "QMIX"):
        ALGOS[name.lower()] = getattr(sb3_marl, name)
    for gym_id in TEAM_ENVS:
        gymnasium.register(gym_id, entry_point="sb3_marl:make_vec_env")
    rl_zoo3.train.ExperimentManager = TeamManager
    rl_zoo3.train.train()
