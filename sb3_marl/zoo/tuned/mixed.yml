batched/simple_tag:
  n_timesteps: 2_400_000
  n_envs: 128
  env_kwargs: {continuous_actions: true}
  teams:
    adversary_*: {algorithm: maddpg, train_freq: 4, gradient_steps: 1, learning_rate: lin_3e-3, gamma: 0.95, tau: 0.05, policy_groups: shared}
    agent_*: {algorithm: ippo, n_steps: 25, batch_size: 640, n_epochs: 4, learning_rate: lin_3e-3, gamma: 0.9, gae_lambda: 0.8, ent_coef: 0.01}
