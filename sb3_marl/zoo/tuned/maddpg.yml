batched/simple_spread:
  env_kwargs: {continuous_actions: true}
  n_envs: 64
  n_timesteps: 400000
  gradient_steps: 1
