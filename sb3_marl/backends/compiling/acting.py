"""The ``RolloutBackend`` of ``compile=True``: an on-policy model's actors, critics and sampling as one graph."""

from functools import partial
from typing import Any

import torch as th

from sb3_marl.backends.compiling.batches import general_form, own_copy
from sb3_marl.backends.compiling.graph import Graph
from sb3_marl.backends.protocols import Learner
from sb3_marl.backends.rollouts import Acted, ActingPolicy, Request, RnnState, split_table
from sb3_marl.networks.heads import GREEDY
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, STATE, JointObservation, all_set


class CompiledActing:
    """:param model: None in a copy of the policy, which belongs to no model."""

    def __init__(self, model: Learner | None) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledActing, (None,)

    def act(
        self, policy: ActingPolicy, observation: JointObservation, rnn_state: RnnState, request: Request
    ) -> Acted | None:
        model = self._model
        is_training_step = request.with_critics and request.sample and request.generator is not None
        if model is None or not is_training_step or not model.updater.backend.compiles:
            return None
        graphs = model.updater.backend.graphs
        acting = observation[ACTING]
        if rnn_state or not policy.extras or request.exploration != GREEDY or model.device.type != "cpu":
            graphs.declines.log("Acting is only compiled for on-policy actors without LSTMs, on a CPU.")
        elif len(acting) != model.n_envs or not all_set(acting):
            graphs.declines.log("Acting runs uncompiled in steps in which some agents do not act.")
        elif graphs.hooks.on_layers():
            graphs.declines.log("Acting runs uncompiled while a network has a hook.")
        elif not (graphs.has_given_up or graphs.is_interrupted):
            trace = partial(_ActingGraph, model, policy, observation, request)
            graph = graphs.find("acting", "acting", (len(acting), request), trace, [])
            return graph and graph.act(observation)
        return None


class _ActingGraph(Graph):
    """It finds the weights and the statistics as constants, which become inputs. Training changes them in place."""

    def __init__(self, model: Learner, policy: ActingPolicy, observation: JointObservation, request: Request) -> None:
        super().__init__(model)
        inputs, self.inputs = own_copy(general_form(policy.tensors(observation), model.roster, [], []))
        self._extras = list(policy.extras)
        self.trace(policy.choose, th.no_grad()(lambda: [policy.choose(inputs, (), request).table()]), [])

        # Views of the inputs, with the keys and the axes of a joint observation.
        views = {} if inputs.state is None else {STATE: inputs.state[0].T}
        by_block = zip(model.roster.blocks, inputs.vectors, inputs.images, inputs.masks, strict=True)
        for block, vectors, images, masks in by_block:
            if block.observation.size:
                views[block.keys[VECTOR]] = vectors.permute(2, 0, 1)
            if block.mask_key:
                views[block.mask_key] = masks.permute(2, 0, 1)
            views |= {block.keys[name]: image.permute(1, 0, 3, 4, 2) for name, image in images.items()}
        self._arrays = {key: view.numpy() for key, view in views.items()}

    def act(self, observation: JointObservation) -> Acted:
        for key, array in self._arrays.items():
            array[...] = observation[key]
        (table,) = self.run([])
        return *split_table(table, self._model.roster, self._extras), ()
