"""The paths of policy classes in version 1 checkpoints.

A checkpoint names its policy by path if the class is none of its algorithm's ``policy_aliases``.
"""

from typing import Any

#: The module that had a class for each policy name, and the class that has those as attributes now.
_FAMILIES = {
    "sb3_marl.algorithms.ddpg.policies": ("sb3_marl.policies.off_policy", "DeterministicPolicy"),
    "sb3_marl.algorithms.dqn.policies": ("sb3_marl.algorithms.dqn.policies", "DqnPolicy"),
    "sb3_marl.algorithms.ppo.policies": ("sb3_marl.policies.on_policy", "StochasticPolicy"),
    "sb3_marl.algorithms.sac.policies": ("sb3_marl.algorithms.sac.policies", "SacPolicy"),
}


def upgrade_policy_path(settings: dict[str, Any]) -> None:
    """Change a checkpoint's settings, which are not decoded yet, in place."""
    policy = settings.get("policy")
    if isinstance(policy, dict) and policy.get("module") in _FAMILIES:
        module, family = _FAMILIES[policy["module"]]
        name = policy["name"]
        if name.startswith("Qmix"):
            family, name = "QmixPolicy", name.removeprefix("Qmix")
        policy.update(module=module, name=f"{family}.{name}")
