"""A twin of ``jaxmarl/6h_vs_8z`` in Numba: six hydralisks against eight scripted zealots.

The units are numbered with the allies first. A unit is alive while its health is above zero.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numba import njit

from sb3_marl.envs.batched import BatchedTask, LazyInfos, Role
from sb3_marl.envs.contract import Step
from sb3_marl.spaces.layouts import MASK_KEY

N_ALLIES = 6
N_ENEMIES = 8
N_UNITS = N_ALLIES + N_ENEMIES
#: The four moves come before ``STOP``. From ``ATTACK`` on, there is an action for each opponent.
STOP = 4
ATTACK = 5
N_ACTIONS = ATTACK + N_ENEMIES
#: An action is repeated for this many ticks of the world.
N_TICKS = 8

_TICK_SECONDS = 1 / 16
_MAX_CYCLES = 101
_MAP_SIZE = 32.0
_WIN_BONUS = 1.0
#: Each action's direction: north, east, south, west, and none for the others.
_DIRECTIONS = np.array([(0.0, 1.0), (1.0, 0.0), (0.0, -1.0), (-1.0, 0.0)] + [(0.0, 0.0)] * (N_ACTIONS - STOP))


def _by_unit(ally: Any, enemy: Any) -> np.ndarray:
    return np.array([ally] * N_ALLIES + [enemy] * N_ENEMIES)


# Hydralisks and zealots are equally fast, and see equally far.
_SPEED = 3.15
_SIGHT = 9.0
_TEAM = _by_unit(0, 1)
_TYPE = _by_unit(5, 3)
_DAMAGE = _by_unit(12.0, 8.0)
_RANGE = _by_unit(5.0, 2.0)
_RADIUS = _by_unit(0.625, 0.5)
_MAX_HEALTH = _by_unit(80.0, 150.0)
_COOLDOWN = _by_unit(0.59, 0.86)
_LAST_ACTION = _by_unit(ATTACK + N_ENEMIES - 1, ATTACK + N_ALLIES - 1)
#: A unit starts up to ``_START_SPREAD`` from its army's centre, along each axis.
_START_CENTRE = _by_unit((8.0, 16.0), (24.0, 16.0))
_START_SPREAD = 2.0

# A unit's features end in a one-hot of SMAX's six unit types.
_N_TYPES = 6
_OWN_WIDTH = 4 + _N_TYPES
_OTHER_WIDTH = 7 + _N_TYPES
_OBSERVATION_SIZE = (N_UNITS - 1) * _OTHER_WIDTH + _OWN_WIDTH
_STATE_SIZE = N_UNITS * (_OWN_WIDTH + 2)

_compiled = njit(cache=True, error_model="numpy")


class Smax(BatchedTask):
    """As in the real env, a dead ally stays in the episode, can only stop, and gets the team's reward."""

    def __init__(self, n_envs: int) -> None:
        features = spaces.Box(-np.inf, np.inf, (_OBSERVATION_SIZE,))
        observation_space = spaces.Dict({"observation": features, MASK_KEY: spaces.Box(0, 1, (N_ACTIONS,), np.int8)})
        allies = Role(N_ALLIES, observation_space, spaces.Discrete(N_ACTIONS))
        super().__init__(n_envs, {"ally": allies}, _MAX_CYCLES, state_size=_STATE_SIZE)
        self.position = np.zeros((n_envs, N_UNITS, 2))
        self.health = np.zeros((n_envs, N_UNITS))
        #: The seconds until each unit can attack. It goes on falling below zero, which the state shows.
        self.cooldown = np.zeros((n_envs, N_UNITS))
        #: Each unit's action at the last step.
        self.action = np.full((n_envs, N_UNITS), STOP)
        #: Where each enemy walks while it sees no ally.
        self.waypoint = np.zeros((n_envs, N_ENEMIES, 2))
        # One buffer serves every observation, since the base class copies it.
        self._features = np.zeros((n_envs, N_ALLIES, _OBSERVATION_SIZE), np.float32)
        self._won = np.zeros(n_envs, bool)
        self._over = np.zeros(n_envs, bool)

    def restart(self, copies: np.ndarray) -> None:
        position = _START_CENTRE + self.rng.uniform(-_START_SPREAD, _START_SPREAD, (len(copies), N_UNITS, 2))
        _separate_starts(position)
        self.position[copies] = position
        self.health[copies] = _MAX_HEALTH
        self.cooldown[copies] = 0
        self.action[copies] = STOP
        self.waypoint[copies] = _MAP_SIZE - position[:, N_ALLIES:]

    def observe(self) -> dict[str, Any]:
        self._features.fill(0)
        masks = np.zeros((self.num_envs, N_ALLIES, N_ACTIONS), bool)
        _observe(self.position, self.health, self.cooldown, self.action, self._features, masks)
        return {"ally": {"observation": self._features, MASK_KEY: masks}}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        chosen = actions["ally"]
        # Numba's code checks no bounds.
        if chosen.min() < 0 or chosen.max() >= N_ACTIONS:
            raise ValueError(f"An action must be from 0 to {N_ACTIONS - 1}.")
        self.action[:, :N_ALLIES] = chosen
        chase_draws = self.rng.random((self.num_envs, N_ENEMIES))
        cooldown_draws = self.rng.random((self.num_envs, N_TICKS, N_UNITS))
        _command_enemies(self.position, self.health, self.waypoint, chase_draws, self.action)
        health_before = self.health[:, N_ALLIES:].sum(axis=1)
        _fight(self.position, self.health, self.cooldown, self.action, cooldown_draws)
        health_after = self.health[:, N_ALLIES:].sum(axis=1)
        allies_live = self.health[:, :N_ALLIES].any(axis=1)
        enemies_live = health_after > 0
        self._won = allies_live & ~enemies_live  # If both armies fall at once, it is a draw.
        self._over = ~(allies_live & enemies_live)
        rewards = (health_before - health_after) / _MAX_HEALTH[N_ALLIES:].sum() + _WIN_BONUS * self._won
        return {"ally": rewards[:, None]}

    def terminated(self) -> dict[str, np.ndarray]:
        return {"ally": self._over[:, None]}

    def state(self) -> np.ndarray:
        state = np.zeros((self.num_envs, _STATE_SIZE), np.float32)
        _write_state(self.position, self.health, self.cooldown, state)
        return state

    def _step_arrays(self) -> Step:
        step = super()._step_arrays()
        assert isinstance(step.infos, LazyInfos)
        step.infos.successes = self._won
        return step


@_compiled
def _squared_distance(position: np.ndarray, unit: int, other: int) -> float:
    dx = position[other, 0] - position[unit, 0]
    dy = position[other, 1] - position[unit, 1]
    return dx * dx + dy * dy


@_compiled
def _target(unit: int, action: int) -> int:
    """The unit that an attack is aimed at. The enemies count the allies backwards."""
    return N_ALLIES + action - ATTACK if unit < N_ALLIES else N_ALLIES - 1 - (action - ATTACK)


@_compiled
def _command_enemies(
    positions: np.ndarray, healths: np.ndarray, waypoints: np.ndarray, draws: np.ndarray, actions: np.ndarray
) -> None:
    """An enemy attacks if it can. If not, it chases a random ally in sight, or else walks to its waypoint."""
    in_sight = np.empty(N_ALLIES, np.int64)
    for env in range(len(positions)):
        position = positions[env]
        for enemy in range(N_ENEMIES):
            unit = N_ALLIES + enemy
            if healths[env, unit] <= 0:
                continue
            n_in_sight = 0
            attack = -1
            nearest = np.inf
            for ally in range(N_ALLIES):
                squared = _squared_distance(position, unit, ally)
                if healths[env, ally] <= 0 or squared >= _SIGHT**2:
                    continue
                in_sight[n_in_sight] = ally
                n_in_sight += 1
                if squared >= _RANGE[unit] ** 2:
                    continue
                candidate = _LAST_ACTION[unit] - ally
                if candidate == actions[env, unit]:
                    squared = -1.0  # The last step's target comes before any nearer one.
                if squared <= nearest:
                    nearest = squared
                    attack = candidate
            if attack >= 0:
                actions[env, unit] = attack
                continue
            goal = position[in_sight[int(draws[env, enemy] * n_in_sight)]] if n_in_sight else waypoints[env, enemy]
            actions[env, unit] = _best_move(goal[0] - position[unit, 0], goal[1] - position[unit, 1])


@_compiled
def _best_move(dx: float, dy: float) -> int:
    """The move whose direction is closest to this offset's."""
    if abs(dy) >= abs(dx):
        return 0 if dy >= 0 else 2
    return 1 if dx > 0 else 3


@_compiled
def _fight(
    positions: np.ndarray, healths: np.ndarray, cooldowns: np.ndarray, actions: np.ndarray, draws: np.ndarray
) -> None:
    """Play one step's ticks. All units attack at once, from where they stood when the tick began."""
    damage = np.empty(N_UNITS)
    push = np.empty((N_UNITS, 2))
    for env in range(len(positions)):
        position = positions[env]
        health = healths[env]
        cooldown = cooldowns[env]
        action = actions[env]
        for tick in range(N_TICKS):
            _attack(position, health, cooldown, action, draws[env, tick], damage)
            _move_and_take_damage(position, health, action, damage)
            _separate(position, health, push)


@_compiled
def _attack(
    position: np.ndarray,
    health: np.ndarray,
    cooldown: np.ndarray,
    action: np.ndarray,
    draws: np.ndarray,
    damage: np.ndarray,
) -> None:
    """Fill ``damage`` with what each unit suffers in this tick, and update the cooldowns."""
    damage[:] = 0
    for unit in range(N_UNITS):
        is_ready = action[unit] >= ATTACK and health[unit] > 0 and cooldown[unit] <= 0
        cooldown[unit] -= _TICK_SECONDS
        if not is_ready:
            continue
        target = _target(unit, action[unit])
        if health[target] > 0 and _squared_distance(position, unit, target) < _RANGE[unit] ** 2:
            damage[target] += _DAMAGE[unit]
            # The next attack comes between one tick early and two ticks late.
            cooldown[unit] = _COOLDOWN[unit] + (3 * draws[unit] - 1) * _TICK_SECONDS


@_compiled
def _move_and_take_damage(position: np.ndarray, health: np.ndarray, action: np.ndarray, damage: np.ndarray) -> None:
    for unit in range(N_UNITS):
        if health[unit] <= 0:
            continue
        health[unit] = max(health[unit] - damage[unit], 0.0)
        for axis in range(2):
            position[unit, axis] += _DIRECTIONS[action[unit], axis] * _SPEED * _TICK_SECONDS
            if not 0 < position[unit, axis] < _MAP_SIZE:
                health[unit] = 0  # The map's edge kills.


@_compiled
def _separate(position: np.ndarray, health: np.ndarray, push: np.ndarray) -> None:
    """Push each pair of living units apart, each by half of their overlap. ``push`` is scratch space."""
    push[:] = 0
    for unit in range(N_UNITS):
        if health[unit] <= 0:
            continue
        x = position[unit, 0]
        y = position[unit, 1]
        for other in range(unit):
            touching = _RADIUS[unit] + _RADIUS[other]
            dx = x - position[other, 0]
            dy = y - position[other, 1]
            squared = dx * dx + dy * dy
            if squared >= touching * touching or health[other] <= 0:
                continue
            share = max(touching / (math.sqrt(squared) + 1e-6) - 1, 0.0) / 2
            push[unit, 0] += share * dx
            push[unit, 1] += share * dy
            push[other, 0] -= share * dx
            push[other, 1] -= share * dy
    for unit in range(N_UNITS):
        position[unit, 0] += push[unit, 0]
        position[unit, 1] += push[unit, 1]


@_compiled
def _separate_starts(positions: np.ndarray) -> None:
    health = np.ones(N_UNITS)
    push = np.empty((N_UNITS, 2))
    for env in range(len(positions)):
        _separate(positions[env], health, push)


@_compiled
def _observe(
    positions: np.ndarray,
    healths: np.ndarray,
    cooldowns: np.ndarray,
    actions: np.ndarray,
    features: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Write into zeros what each living ally sees: the other units that are in sight, and then itself."""
    masks[:, :, STOP] = True
    for env in range(len(positions)):
        position = positions[env]
        for unit in range(N_UNITS):
            if healths[env, unit] <= 0:
                continue
            health = healths[env, unit] / _MAX_HEALTH[unit]
            cooldown = min(max(cooldowns[env, unit] / _COOLDOWN[unit], 0.0), 1.0)
            action = actions[env, unit]
            attack = action / _LAST_ACTION[unit] if action >= ATTACK else 0.0
            for ally in range(N_ALLIES):
                squared = _squared_distance(position, ally, unit)
                if ally == unit or healths[env, ally] <= 0 or squared >= _SIGHT**2:
                    continue
                seen = features[env, ally, (unit - (unit > ally)) * _OTHER_WIDTH :]
                seen[0] = health
                seen[1] = (position[unit, 0] - position[ally, 0]) / _SIGHT
                seen[2] = (position[unit, 1] - position[ally, 1]) / _SIGHT
                seen[3] = _DIRECTIONS[action, 0]
                seen[4] = _DIRECTIONS[action, 1]
                seen[5] = attack
                seen[6] = cooldown
                seen[7 + _TYPE[unit]] = 1
                if unit >= N_ALLIES:
                    masks[env, ally, ATTACK + unit - N_ALLIES] = squared < _RANGE[ally] ** 2
            if unit < N_ALLIES:
                own = features[env, unit, -_OWN_WIDTH:]
                own[0] = health
                own[1] = position[unit, 0] / _MAP_SIZE
                own[2] = position[unit, 1] / _MAP_SIZE
                own[3] = cooldown
                own[4 + _TYPE[unit]] = 1
                masks[env, unit, :STOP] = True


@_compiled
def _write_state(positions: np.ndarray, healths: np.ndarray, cooldowns: np.ndarray, state: np.ndarray) -> None:
    """Write into zeros each living unit's features, then all teams, then all types. Only health is scaled."""
    for env in range(len(positions)):
        for unit in range(N_UNITS):
            state[env, N_UNITS * _OWN_WIDTH + unit] = _TEAM[unit]
            state[env, N_UNITS * (_OWN_WIDTH + 1) + unit] = _TYPE[unit]
            if healths[env, unit] <= 0:
                continue
            own = state[env, unit * _OWN_WIDTH :]
            own[0] = healths[env, unit] / _MAX_HEALTH[unit]
            own[1] = positions[env, unit, 0]
            own[2] = positions[env, unit, 1]
            own[3] = cooldowns[env, unit]
            own[4 + _TYPE[unit]] = 1
