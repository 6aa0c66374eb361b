"""What random play cannot decide: the family, the horizon, sharing and memory. A race may overrule each guess."""

from typing import Any, NamedTuple

import numpy as np

from sb3_marl.advice.profiles import Profile

#: Beyond this many agents, critics that concatenate them all cost more than they give.
MANY_AGENTS = 8
#: A short horizon is this many times shorter than the long one.
_SHORTER = 5


class Plan(NamedTuple):
    algo: str
    gamma: float
    #: Whether agents with equal spaces share an actor: ``"by_role"``, ``"by_spaces"`` or ``"independent"``.
    sharing: str
    #: Whether a shared actor is told who it acts for.
    has_index: bool = True
    has_memory: bool = False

    def __str__(self) -> str:
        actors = "shared actors" if self.has_index else "shared actors without an index"
        actors = "own actors" if self.sharing == "independent" else actors
        memory = ", LSTM" if self.has_memory else ""
        return f"{self.algo}, gamma {self.gamma}, {actors}{memory}"


def first_plan(profile: Profile) -> Plan:
    """The favourite in a race, and the advice without one."""
    shares_by_role = any(len(group) > 1 for group in profile.like_agents)
    return Plan(choose_family(profile)[0], long_discount(profile), "by_role" if shares_by_role else "independent")


def choose_family(profile: Profile) -> tuple[str, str]:
    """An algorithm's name, and the reason for it."""
    if profile.is_zero_sum:
        return "league", (
            "The sides' returns add up to 0. Plain self-play goes round in circles there, which a league damps."
        )
    obstacle = _why_not_off_policy(profile)
    if obstacle is not None:
        return "mappo", obstacle
    if profile.is_sparse:
        return "mappo", (
            f"Only {profile.share_of_rewarded_steps:.1%} of random steps had a reward. PPO's returns carry a rare "
            "reward back over many steps at once."
        )
    if profile.has_spikes:
        return "mappo", (
            f"Rewards of {profile.largest_reward:.3g} stand among typical ones of {profile.typical_reward:.2g}. In a "
            "replay buffer they would outweigh the small ones for good. PPO rescales to what its latest rollout holds."
        )
    if profile.has_discrete_actions:
        return "mappo", "The actions are discrete, where PPO learns the most in a given time."
    return "maddpg", (
        f"The actions are continuous, and {profile.share_of_rewarded_steps:.0%} of random steps had a reward. Critics "
        "of the joint action learn that from few steps."
    )


def _why_not_off_policy(profile: Profile) -> str | None:
    roster = profile.roster
    if profile.has_unbounded_actions:
        return "Some actions have no bounds, which only PPO's actors can take."
    if roster.has_turns:
        return "The agents take turns, where PPO is the best tried."
    if profile.has_images:
        return "The agents see images, which would fill the memory in a replay buffer."
    if len(roster) > MANY_AGENTS:
        return f"With {len(roster)} agents, each step holds many samples, and PPO's few passes over them cost least."
    return None


def long_discount(profile: Profile) -> float:
    """It looks two episodes ahead. A long horizon only slows learning, but a short one misses a late penalty."""
    if not profile.episodes or profile.episodes_end_early:
        return 0.99  # A good team's episodes may be far longer than those of random play.
    # Beyond 0.99 the returns get so noisy that it takes a late reward to make that worthwhile.
    highest = 0.999 if profile.has_late_rewards else 0.99
    return round(float(np.clip(1 - 1 / (2 * profile.episode_length), 0.95, highest)), 3)


def other_families(profile: Profile, favourite: Plan) -> list[str]:
    """The favourite's rivals in a race. VDN and QMIX are none, since they would pool the agents' rewards."""
    if _why_not_off_policy(profile) is not None:
        return []
    families = ["mappo", "maddpg", "masac" if profile.has_continuous_actions else "idqn"]
    return [algo for algo in families if algo != favourite.algo]


def changes_to_try(profile: Profile, favourite: Plan) -> list[dict[str, Any]]:
    """The variants that a race tries on the best family."""
    changes: list[dict[str, Any]] = []
    if favourite.sharing != "independent":
        changes.append({"has_index": False})
    if profile.episode_length > 1:
        changes.append({"gamma": round(1 - _SHORTER * (1 - favourite.gamma), 3)})
    if any(len(block) > 1 for block in profile.roster.blocks) and len(profile.roster) <= MANY_AGENTS:
        changes.append({"sharing": "by_spaces" if favourite.sharing == "independent" else "independent"})
    if profile.episode_length > 1:
        changes.append({"has_memory": True})
    return changes
