"""SMAX, JaxMARL's version of the StarCraft Multi-Agent Challenge, against its scripted enemy."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO, SMAX, Scenario
from PIL import Image, ImageDraw

from sb3_marl.envs.batched import LazyInfos
from sb3_marl.envs.contract import Step
from sb3_marl.envs.jaxmarl.task import JaxMarlTask, View, make_env, stacked
from sb3_marl.utils.validation import check_choice, check_count, check_keys

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(SMAX).parameters.items()}
_BY_UNIT_TYPE = [name for name, default in _DEFAULTS.items() if isinstance(default, jax.Array)]
_PIXELS_PER_UNIT = 16
_ALLY_COLOUR = "#2f6fd0"
_ENEMY_COLOUR = "#d0452f"


class SmaxTask(JaxMarlTask):
    """A dead unit stays in the episode, since SMAX goes on giving it the team's reward. It can only stop.

    :param kwargs: for JaxMARL's ``HeuristicEnemySMAX``. ``scenario`` may be the name of a map.
    """

    def __init__(self, n_envs: int, *, render_mode: str | None = None, **kwargs: Any) -> None:
        _check(kwargs)
        env = make_env("HeuristicEnemySMAX", kwargs, _build)
        # SMAX checks its time limit before it counts the step, so its episodes last one step more than max_steps.
        super().__init__(n_envs, env, _view, "ally", env.max_steps + 1, render_mode)
        self._won = np.zeros(self.num_envs, bool)

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        rewards = super().advance(actions)
        allies_live, enemies_live = self._armies_live()
        self._won = allies_live & ~enemies_live  # If both armies fall at once, it is a draw.
        return rewards

    def terminated(self) -> dict[str, np.ndarray]:
        # SMAX's own "done" does not tell the end of a battle from the time limit.
        allies_live, enemies_live = self._armies_live()
        return {"ally": ~(allies_live & enemies_live)[:, None]}

    def _step_arrays(self) -> Step:
        step = super()._step_arrays()
        assert isinstance(step.infos, LazyInfos)
        step.infos.successes = self._won
        return step

    def _armies_live(self) -> tuple[np.ndarray, np.ndarray]:
        """For each env, whether any ally is alive, and whether any enemy is."""
        alive = self._episodes.env_state.state.unit_alive
        return alive[:, : self.env.num_allies].any(axis=1), alive[:, self.env.num_allies :].any(axis=1)

    def draw(self, copy: int) -> np.ndarray:
        """Each living unit is a disc with its type's letter, under a bar for its health."""
        units = self._env_state_of(copy).state
        radii = np.asarray(self.env.unit_type_radiuses)[units.unit_types] * _PIXELS_PER_UNIT
        health = units.unit_health / np.asarray(self.env.unit_type_health)[units.unit_types]
        size = (round(self.env.map_width * _PIXELS_PER_UNIT), round(self.env.map_height * _PIXELS_PER_UNIT))
        image = Image.new("RGB", size, "#f4f1ea")
        canvas = ImageDraw.Draw(image)
        for unit in np.flatnonzero(units.unit_alive):
            x, y = units.unit_positions[unit] * _PIXELS_PER_UNIT
            y = image.height - y
            radius = radii[unit]
            colour = _ALLY_COLOUR if unit < self.env.num_allies else _ENEMY_COLOUR
            canvas.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
            canvas.text((x, y), self.env.unit_type_shorthands[units.unit_types[unit]], "white", anchor="mm")
            bar_end = x - radius + 2 * radius * health[unit]
            canvas.rectangle((x - radius, y - radius - 4, bar_end, y - radius - 2), "#2c9a4b")
        return np.asarray(image)


def _check(kwargs: Mapping[str, Any]) -> None:
    check_keys("SMAX", kwargs, [*_DEFAULTS, "enemy_shoots", "attack_mode"])
    for name in ("num_allies", "num_enemies", "max_steps", "world_steps_per_env_step"):
        if name in kwargs:
            check_count(name, kwargs[name])
    n_types = len(kwargs.get("unit_type_names", _DEFAULTS["unit_type_names"]))
    for name in _BY_UNIT_TYPE:
        # JAX would not complain about an index beyond a short array's end.
        if np.shape(kwargs.get(name, _DEFAULTS[name])) != (n_types,):
            raise ValueError(f"{name} must hold a number for each of the {n_types} unit types.")
    if "attack_mode" in kwargs:
        check_choice("attack_mode", kwargs["attack_mode"], ("closest", "random"))
    if not isinstance(kwargs.get("scenario"), Scenario | None):
        check_choice("scenario", kwargs["scenario"], MAP_NAME_TO_SCENARIO)


def _build(env_id: str, **kwargs: Any) -> Any:
    """A settings file holds names and lists, where SMAX takes a ``Scenario`` and JAX's arrays."""
    if isinstance(kwargs.get("scenario"), str):
        kwargs["scenario"] = MAP_NAME_TO_SCENARIO[kwargs["scenario"]]
    arrays = {name: jnp.asarray(kwargs[name], float) for name in kwargs if name in _BY_UNIT_TYPE}
    return jaxmarl.make(env_id, **kwargs | arrays)


def _view(env: Any, env_state: Any, observations: Mapping[str, Any]) -> View:
    masks = stacked(env, env.get_avail_actions(env_state)) if env.action_type == "discrete" else None
    return View(stacked(env, observations), masks, observations["world_state"])
