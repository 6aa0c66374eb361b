"""An on-policy model's actors, critics and sampling as one graph, for the steps of its rollouts."""

from typing import Any

import numpy as np
import torch as th
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_marl.backends.compiling import backends
from sb3_marl.backends.compiling.batches import general_form, own_copy
from sb3_marl.backends.compiling.conditions import Conditions
from sb3_marl.backends.compiling.faster_forms import FASTER_FORMS
from sb3_marl.backends.compiling.tracing import TracingMode, make_inputs_of_the_rest, refusing_draws_outside_torch
from sb3_marl.policies.on_policy import Decision, StochasticPolicy
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.flags import all_set


class CompiledActing:
    """For one number of env copies, in all of which all agents act."""

    def __init__(self, model: Any, observation: JointObservation) -> None:
        self.n_envs = len(observation[ACTING])
        self._policy: StochasticPolicy = model.policy
        observations, self._inputs = own_copy(general_form(self._policy.tensors(observation), model.roster, [], []))
        self._input_arrays = _arrays_of(observations, model.roster)
        self.conditions = Conditions(model, self._policy.decision_table)
        mode = TracingMode(model.device)

        def decision_table(*_inputs: th.Tensor) -> list[th.Tensor]:
            with th.no_grad(), self.conditions.recording_reads(), mode:
                return [self._policy.decision_table(observations, [], True, model.generator)]

        with refusing_draws_outside_torch(model):
            module = make_fx(decision_table, decomposition_table=FASTER_FORMS)(*self._inputs)
        self._noise = mode.noise
        # The weights and the statistics become inputs too. Training changes them in place.
        make_inputs_of_the_rest(module, self._inputs, model.device, self.conditions)
        # After a side effect, the graph is right for this one step, which is not worth kernels.
        self._function = module if self.conditions.side_effect else backends.compiled(module, self._inputs)

    @staticmethod
    def can_run(model: Any, observation: JointObservation) -> bool:
        """Where agents wait or have left, running the networks for only some env copies is quicker."""
        return model.device.type == "cpu" and not any(model.policy.rnn_sizes) and all_set(observation[ACTING])

    def decide(self, observation: JointObservation, rnn_state: Any) -> Decision:
        for key, array in self._input_arrays.items():
            array[...] = observation[key]
        for values, draw, generator in self._noise:
            draw(values, generator=generator)
        with th.no_grad():
            (table,) = self._function(*self._inputs)
        return self._policy.decision_from(table, rnn_state)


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
