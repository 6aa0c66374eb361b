env: batched/simple_spread
env_kwargs: {}
settings:
  policy: EntityPolicy
  n_timesteps: 6400000
  n_envs: 128
  n_steps: 25
  batch_size: 320
  n_epochs: 2
  learning_rate: lin_4e-3
  gamma: 0.86
  gae_lambda: 0.8
  ent_coef: 0.04
  policy_groups: shared
  policy_kwargs:
    net_arch:
      pi: []
      vf:
      - 64
    share_features_extractor: true
    network_spec:
    - type: slice
      input: observation
      of: 18
      output: velocity
      stop: 2
    - type: slice
      input: observation
      output: landmarks
      start: 4
      stop: 10
      n_entities: 3
    - type: slice
      input: observation
      output: others
      start: 10
      stop: 14
    - type: concat
      input:
      - velocity
      - others
      output: own
    - type: concat
      input:
      - own
      - landmarks
    - type: dense
      units: 64
      activation: silu
    - type: dense
      units: 64
      activation: silu
    - type: entity_pooling
      pool: max
    - type: concat
      input:
      - own
      - main
    - type: layernorm
    - type: dense
      units: 96
      activation: silu
    - type: dense
      units: 96
      activation: silu
seed: 0
command: sb3-marl train --algo mappo --env batched/simple_spread --seed 0
score:
  agent: -7.05
