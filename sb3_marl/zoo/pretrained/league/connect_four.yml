env: batched/connect_four
env_kwargs: {}
settings:
  n_timesteps: 8000000
  n_envs: 512
  batch_size: 512
  n_epochs: 1
  learning_rate: lin_2e-3
  gae_lambda: 0.7
  ent_coef:
    start: 0.03
    end: 0.01
  anchor_coef: 0
  self_play: 0.9
  policy_kwargs:
    net_arch:
    - 128
    - 64
    features_extractor_class: ConnectFourLines
    share_features_extractor: true
    normalize_observations: false
seed: 0
command: sb3-marl train --algo league --env batched/connect_four --seed 0
score:
  player: 1.0
