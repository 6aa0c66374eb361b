"""The policy of implicit Q-learning."""

import torch as th

from sb3_marl.networks.critics import Critics
from sb3_marl.policies.off_policy import ActorCriticPolicy
from sb3_marl.spaces.tensors import Observations


class IqlPolicy(ActorCriticPolicy):
    """``Q(s, a) = V(s) + A(s, a)``, with ``value_net`` as ``V`` and ``critic`` as ``A``.

    An action changes a value far less than the state does. One network for both would spend itself on the state.
    """

    targets_choose_actions = False
    value_net: Critics
    value_net_target: Critics

    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        return self.value_net_target(observations, []) + self.critic[0](observations, actions)

    def make_value_net(self) -> Critics:
        """It sees the same agents as the critics do, without their actions."""
        factory = self.encoder_factory("critic")
        return self._with_rnn_state(self._make_critic(self.sharing.scopes, factory, with_actions=False))
