env: batched/traffic_junction
env_kwargs:
  level: medium
settings:
  n_timesteps: 2048000
  n_envs: 64
  n_steps: 40
  batch_size: 256
  n_epochs: 2
  learning_rate: lin_6e-3
  gamma: 0.9
  gae_lambda: 0.3
  policy_groups: shared
  policy_kwargs:
    message_size: 32
    share_features_extractor: true
    layer_norm: true
seed: 0
command: sb3-marl train --algo ippo --env batched/traffic_junction --seed 0
score:
  car: -2.04
