"""Version 1 checkpoints that name a policy by the path of a class which has moved since."""

import pytest

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, QMIX
from sb3_marl.storage.upgrades.policies import upgrade_policy_path
from sb3_marl.storage.values import find_class


@pytest.mark.parametrize(
    ("family", "name", "algorithm"),
    [
        ("ddpg", "MlpPolicy", MADDPG),
        ("sac", "CnnPolicy", MASAC),
        ("ppo", "EntityLstmPolicy", MAPPO),
        ("dqn", "MlpLstmPolicy", IDQN),
        ("dqn", "QmixEntityPolicy", QMIX),
    ],
)
def test_a_former_path_leads_to_the_same_policy(family, name, algorithm):
    path = {"$type": "class", "module": f"sb3_marl.algorithms.{family}.policies", "name": name}
    upgrade_policy_path({"policy": path})
    assert find_class(path["module"], path["name"], "policy") is algorithm.policy_aliases[name.removeprefix("Qmix")]
