batched/simple_tag:
  n_timesteps: 400_000
  n_envs: 128
  env_kwargs: {continuous_actions: true}
  teams:
    adversary_*: {algorithm: maddpg, gradient_steps: 2, learning_rate: lin_3e-3, tau: 0.05, policy_groups: shared}
    agent_*: {algorithm: ippo, n_steps: 25, batch_size: 640, learning_rate: lin_3e-3, gamma: 0.9}
