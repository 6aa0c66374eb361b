"""What the rules behind ``recommend`` go by, and what they give."""

from typing import Any, NamedTuple

from sb3_marl.advice.profiles import Profile

#: Below this many seconds for a step of one env, updates take most of the time.
_FAST_STEP = 4e-5
#: A shorter run is over before many copies and few updates have gained anything.
_STEPS_OF_A_LONG_RUN = 300_000


class Situation(NamedTuple):
    profile: Profile
    #: Whether one call steps all envs.
    batched: bool
    #: The number of envs, if the env is built already.
    fixed_n_envs: int | None
    total_timesteps: int | None
    #: Whether the run lasts for a given time.
    is_timed: bool = False

    @property
    def has_known_end(self) -> bool:
        """Only then can schedules fall over the run."""
        return self.is_timed or self.total_timesteps is not None

    @property
    def has_cheap_steps(self) -> bool:
        """Whether steps cost less than updates, and the run may take many."""
        may_take_many = self.is_timed or self.total_timesteps is None or self.total_timesteps >= _STEPS_OF_A_LONG_RUN
        return self.profile.seconds_per_step < _FAST_STEP and may_take_many


class Choice(NamedTuple):
    #: Spelled as in a settings file.
    settings: dict[str, Any]
    reason: str
