"""From a plan to settings: the networks, who shares them, and the env copies. Each choice comes with its reason."""

import shutil
from typing import Any

from sb3_marl.advice.plans import MANY_AGENTS, Plan, choose_family, first_plan, long_discount
from sb3_marl.advice.profiles import Profile
from sb3_marl.advice.recipes import recipe_for
from sb3_marl.advice.situations import Choice, Situation
from sb3_marl.spaces.groups import role_of
from sb3_marl.utils.validation import usable_cores

#: Above this many seconds for a step of one env, workers help.
_SLOW_STEP = 5e-4
_N_ENVS = 8
_N_BATCHED_ENVS = 32
_N_FAST_ENVS = 128
_ENVS_PER_WORKER = 4
_MOST_WORKERS = 8
#: Compiling takes up to a minute, and saves a millisecond or two of each update.
_UPDATES_WORTH_COMPILING = 50_000
_WON = "This did best in the race."


def choices_for(situation: Situation, plan: Plan) -> list[Choice]:
    profile = situation.profile
    envs = envs_and_workers(situation)
    recipe, steps_per_update = recipe_for(situation, plan.algo, envs.settings["n_envs"])
    choices = [_algorithm(profile, plan), _policy(profile, plan)]
    if plan.algo != "league":  # A league has its own sharing, critics and discount.
        choices += [_sharing(profile, plan), _discount(profile, plan)]
    if plan.algo not in ("league", "idqn"):
        choices.append(_critics(profile, plan))
    return [*choices, envs, *recipe, _compile(situation.total_timesteps, steps_per_update)]


def _algorithm(profile: Profile, plan: Plan) -> Choice:
    favourite, reason = choose_family(profile)
    if plan.algo == "league":
        return Choice({"algo": "league", "algorithm": "ippo"}, reason)
    return Choice({"algo": plan.algo}, reason if plan.algo == favourite else _WON)


def _policy(profile: Profile, plan: Plan) -> Choice:
    if profile.has_images:
        encoder = "MultiInput"
        reason = "Images go through a CNN."
        if profile.has_entities:
            reason += " EntityPolicy reads no images, so the entities are flattened, with zeros for hidden ones."
    elif profile.has_entities:
        encoder = "Entity"
        reason = "The observations hold entities with masks, which this policy obeys."
        if profile.roster.has_sets:
            reason = "The observations hold a Sequence or a Graph, which only this policy reads."
    else:
        encoder = "Mlp"
        reason = "The observations hold no images, and no entities with masks."
    if plan.has_memory:
        return Choice({"policy": f"{encoder}LstmPolicy"}, f"{reason} An LSTM did best in the race.")
    return Choice({"policy": f"{encoder}Policy"}, reason)


def _sharing(profile: Profile, plan: Plan) -> Choice:
    roster = profile.roster
    is_first_guess = plan.sharing == first_plan(profile).sharing
    if plan.sharing == "independent":
        reason = "No two agents have the same role and the same spaces."
        return Choice({"policy_groups": "independent"}, reason if is_first_guess else _WON)

    if plan.sharing == "by_spaces":
        groups = [list(block.agents) for block in roster.blocks]
    else:
        groups = [[roster.agents[index] for index in group] for group in profile.like_agents]
    policy_groups: str | dict[str, list] = "by_role"
    if plan.sharing == "by_spaces" or len(groups) > len({role_of(agent) for agent in roster.agents}):
        policy_groups = {f"group_{number}": group for number, group in enumerate(groups) if len(group) > 1}
    if not plan.has_index:
        reason = "One actor for like agents did best in the race, when it was not told who it acts for."
        return Choice({"policy_groups": policy_groups, "policy_kwargs": {"agent_index": False}}, reason)
    reason = "Agents with the same role and spaces share an actor, and so learn from each other's steps."
    reason = f"{reason if is_first_guess else _WON} They may have different jobs, so the actor is told who it acts for."
    return Choice({"policy_groups": policy_groups, "policy_kwargs": {"agent_index": True}}, reason)


def _critics(profile: Profile, plan: Plan) -> Choice:
    roster = profile.roster
    if plan.algo != "mappo":
        reason = (
            "A critic sees every agent, so that the others' actions do not look like noise to it. Each agent has its "
            "own, since each needs the gradient for its own action."
        )
        return Choice({"critic_scope": "all", "critic_groups": "independent"}, reason)
    if not profile.has_team_reward or profile.has_spikes:
        reason = "A critic sees its own agent only. With few inputs, it learns sooner what that agent's rewards follow."
        return Choice({"critic_scope": "self"}, reason)
    if 0 < roster.state_size < sum(len(block) * block.observation.size for block in roster.blocks):
        reason = "All agents get one reward, so critics read the env's state, which is smaller than all observations."
        return Choice({"critic_scope": "state"}, reason)
    if len(roster) > MANY_AGENTS:
        reason = (
            f"A pooled critic sees all {len(roster)} agents at a cost that grows with their number, not its square."
        )
        policy_kwargs: dict[str, Any] = {"pooled_critic": True}
        if profile.has_entities and not profile.has_images:
            # Pooling takes two hidden layers, and the entity policy's critics have one by default.
            policy_kwargs["net_arch"] = {"pi": [], "qf": [64, 64]}
        return Choice({"critic_scope": "all", "policy_kwargs": policy_kwargs}, reason)
    return Choice({"critic_scope": "all"}, "All agents get one reward, so a critic sees them all.")


def _discount(profile: Profile, plan: Plan) -> Choice:
    length = profile.episode_length
    if plan.gamma != long_discount(profile):
        reason = _WON
    elif not profile.episodes:
        reason = f"No episode ended within {length:,} steps, so this looks far ahead."
    elif profile.episodes_end_early:
        reason = f"Random episodes end after {length:,} steps at most, and a good team's may be far longer."
    else:
        horizon = round(1 / (1 - plan.gamma))
        reason = f"Episodes last up to {length:,} steps, and this looks about {horizon:,} ahead"
        if horizon >= length:
            reason += ", so that a late reward counts."
        else:
            reason += ". Raise it if an action matters for longer than that."
    return Choice({"gamma": plan.gamma}, reason)


def envs_and_workers(situation: Situation) -> Choice:
    seconds = situation.profile.seconds_per_step
    speed = f"A step of one copy takes {seconds * 1e3:.3g} ms here."
    if situation.fixed_n_envs is not None:
        reason = f"{speed} The env is built already. For more copies, pass a function that builds it."
        return Choice({"n_envs": situation.fixed_n_envs, "n_workers": 0}, reason)
    if situation.batched:
        n_envs = _N_FAST_ENVS if situation.has_cheap_steps else _N_BATCHED_ENVS
        return Choice({"n_envs": n_envs, "n_workers": 0}, f"{speed} One call steps all copies, so more cost little.")
    # One core is the learner's.
    n_workers = min(usable_cores() - 1, _MOST_WORKERS)
    if seconds > _SLOW_STEP and n_workers > 1:
        settings = {"n_envs": n_workers * _ENVS_PER_WORKER, "n_workers": n_workers}
        return Choice(settings, f"{speed} That is slow enough for worker processes to help, on the spare cores.")
    cause = (
        "this machine has too few cores" if seconds > _SLOW_STEP else "their messages would cost more than they save"
    )
    reason = f"{speed} The copies share each call of the actors. There are no workers, as {cause}."
    return Choice({"n_envs": _N_ENVS, "n_workers": 0}, reason)


def _compile(total_timesteps: int | None, steps_per_update: float) -> Choice:
    worth_it_from = _UPDATES_WORTH_COMPILING * steps_per_update
    if total_timesteps is None or total_timesteps < worth_it_from:
        return Choice(
            {"compile": False}, f"Compiling would save time in a run of {worth_it_from:,.0f} timesteps or more."
        )
    if not any(shutil.which(compiler) for compiler in ("g++", "clang++", "cl")):
        return Choice({"compile": False}, "Compiling would save time, but this machine has no C++ compiler.")
    n_updates = total_timesteps / steps_per_update
    return Choice({"compile": True}, f"The run makes about {n_updates:,.0f} updates, so compiling saves time.")
