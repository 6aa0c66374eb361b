batched/simple_crypto:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 300_000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 50_000
  learning_rate: lin_4e-3
  gamma: 0.7
  tau: 0.15
