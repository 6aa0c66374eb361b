env: batched/rescue
env_kwargs: {}
settings:
  n_timesteps: 2700000
  n_envs: 600
  gradient_steps: 1
  learning_starts: 6000
  buffer_size: 100000
  learning_rate: 0.003
  gamma: 0.97
  tau: 0.05
  n_steps: 5
  action_noise:
    type: ornstein-uhlenbeck
    sigma: 0.3
  imitation_weight: 1
  ramp_episodes: 3000
  return_bound_decay: 0.95
seed: 0
command: sb3-marl train --algo gasil --env batched/rescue --seed 0
score:
  hunter: 9.19
