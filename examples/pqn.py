"""PQN (Gallici et al. 2024, arXiv 2407.04811), written outside the package with public names only.

It is Q-learning on fresh rollouts from many envs, with no replay buffer and no target network. LayerNorm keeps it
stable, and its targets are Peng's Q(λ) returns::

    G = r + gamma * ((1 - λ) * max Q(s') + λ * G')

That is the return of GAE for the values ``V(s) = max Q(s)``, which a ``QPolicy`` gives as it acts. So the on-policy
base already computes the targets, with ``gae_lambda`` as λ. Each agent learns alone, as in IDQN.

    python examples/pqn.py
    sb3-marl train --algo examples.pqn:PQN --env batched/simple_spread --n-envs 64
"""

from sb3_marl import evaluate_agents, make_vec_env
from sb3_marl.extend import EpsilonGreedy, Loss, Minibatch, OnPolicyLearner, QPolicy, policy_variants, td_loss


class PQN(EpsilonGreedy, OnPolicyLearner):
    """Parallelised Q-network, for discrete actions."""

    policy_aliases = policy_variants(QPolicy)
    default_scope = "self"
    default_policy_kwargs = {"layer_norm": True}

    learning_rate = 2e-3
    gamma = 0.95
    gae_lambda = 0.65
    n_epochs = 4
    max_grad_norm = 10.0
    normalize_advantage = False

    def build_networks(self) -> None:
        self.add_optimizer("q", self.policy.actor)

    def update(self, batch: Minibatch) -> None:
        """Each Q-network regresses on the Q(λ) returns of the actions that were taken."""
        policy = self.policy
        q_values = policy.values(batch.observations, batch.actions, batch.lstm_inputs)
        terms = policy.actor.averaged(td_loss(q_values, batch.returns), batch.observations)
        self.updater.step("q", Loss(terms))


def main(n_timesteps: int = 300_000, seed: int = 0) -> float:
    """Train on spread with discrete actions, and return an agent's mean return. Random play gets about -26."""
    env = make_vec_env("batched/simple_spread", n_envs=64)
    model = PQN("MlpPolicy", env, policy_groups="shared", seed=seed).learn(n_timesteps)
    result = evaluate_agents(model, make_vec_env("batched/simple_spread", n_envs=250), 500, seed=seed)
    print(result)
    return result.mean


if __name__ == "__main__":
    main()
