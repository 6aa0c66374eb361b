"""An on-policy model's actors, critics and sampling as one graph, for the steps of its rollouts."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_marl.policies.array_policy import is_watched
from sb3_marl.policies.on_policy import Decision, StochasticPolicy
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import PRESENT, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.training.compiling import backends
from sb3_marl.training.compiling.batches import general_form, own_copy
from sb3_marl.training.compiling.conditions import Conditions, layouts_of
from sb3_marl.training.compiling.faster_forms import FASTER_FORMS
from sb3_marl.training.compiling.tracing import RefuseReads, make_inputs_of_the_rest, refusing_draws_outside_torch
from sb3_marl.utils.flags import all_set


class CompiledActing:
    """For one number of env copies, in all of which all agents act."""

    def __init__(self, model: Any, observation: JointObservation) -> None:
        self.n_envs = len(observation[PRESENT])
        self._policy: StochasticPolicy = model.policy
        self._networks = (model.policy.actor, model.policy.critic[0])
        observations, self._inputs = own_copy(general_form(self._policy.tensors(observation), model.roster, [], []))
        self._input_arrays = _arrays_of(observations, model.roster)
        generator = th.Generator()  # Tracing must leave the model's own as it is.
        self.conditions = Conditions()

        def decision_table(*_inputs: th.Tensor) -> list[th.Tensor]:
            with th.no_grad(), self.conditions.recording_reads_of(model), RefuseReads():
                return [self._policy.decision_table(observations, [], True, generator)]

        with refusing_draws_outside_torch(model):
            module = make_fx(decision_table, decomposition_table=FASTER_FORMS)(*self._inputs)
        # The weights and the statistics become inputs too. Training changes them in place.
        self._noise = make_inputs_of_the_rest(module, self._inputs, model.device)
        self.conditions.ask(partial(layouts_of, self._inputs))
        self._function = backends.compiled(module, self._inputs)

    @staticmethod
    def can_run(model: Any, observation: JointObservation) -> bool:
        """Where agents wait or have left, running the networks for only some env copies is quicker."""
        return model.device.type == "cpu" and not any(model.policy.memory_sizes) and all_set(observation[PRESENT])

    def decide(self, observation: JointObservation, lstm_state: Any, generator: th.Generator) -> Decision | None:
        """None while a user's hook waits for the networks to run."""
        if any(map(is_watched, self._networks)):
            return None
        for key, array in self._input_arrays.items():
            array[...] = observation[key]
        for values, draw, _ in self._noise:
            draw(values, generator=generator)
        with th.no_grad():
            (table,) = self._function(*self._inputs)
        return self._policy.decision_from(table, lstm_state)


def _arrays_of(observations: Observations, roster: Roster) -> dict[str, np.ndarray]:
    """Views of these tensors, with the keys and axes of a joint observation."""
    tensors = {} if observations.state is None else {STATE: observations.state[0].T}
    by_block = zip(roster.blocks, observations.vectors, observations.images, observations.masks, strict=True)
    for block, vectors, images, masks in by_block:
        if block.observation.size:
            tensors[block.keys[VECTOR]] = vectors.permute(2, 0, 1)
        if block.mask_key and masks is not None:
            tensors[block.mask_key] = masks.permute(2, 0, 1)
        for name, image in images.items():
            tensors[block.keys[name]] = image.permute(1, 0, 3, 4, 2)
    return {key: tensor.numpy() for key, tensor in tensors.items()}
