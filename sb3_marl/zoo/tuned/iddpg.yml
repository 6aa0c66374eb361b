# The noise keeps its direction for about half a swing, which is what first brings the car up the hill.
MountainCarContinuous-v0:
  n_timesteps: 60_000
  n_envs: 20
  gradient_steps: 1
  learning_starts: 20
  learning_rate: lin_2e-3
  gamma: 0.99
  n_steps: 10
  tau: 0.05
  action_noise: {type: ornstein-uhlenbeck, sigma: 0.2, theta: 0.03}

Pendulum-v1:
  n_timesteps: 20_000
  learning_rate: 2e-3
  gamma: 0.95

# As for MADDPG.
batched/simple_speaker_listener:
  env_kwargs: {continuous_actions: true}
  n_timesteps: 600_000
  n_envs: 150
  gradient_steps: 1
  learning_starts: 3750
  buffer_size: 30_000
  learning_rate: lin_1e-2
  policy_delay: 2
  gamma: 0.85
  n_steps: 4
  tau: 0.1
  action_noise: {type: gaussian, sigma: 0.2}
  preactivation_penalty: 1e-3
  policy_kwargs: {activation_fn: SiLU}
