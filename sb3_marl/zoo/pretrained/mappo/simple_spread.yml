env: batched/simple_spread
env_kwargs: {}
settings:
  policy: EntityPolicy
  n_timesteps: 6400000
  n_envs: 256
  n_steps: 25
  batch_size: 640
  n_epochs: 2
  learning_rate: lin_3e-3
  gamma: 0.9
  gae_lambda: 0.7
  policy_groups: shared
  policy_kwargs:
    net_arch:
      pi: []
      vf:
      - 32
    network_spec: &id001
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
      units: 48
    - type: dense
      units: 48
    - type: entity_pooling
      pool: max
    - type: concat
      input:
      - own
      - main
    - type: dense
      units: 64
    v_network_spec: *id001
seed: 0
command: sb3-marl train --algo mappo --env batched/simple_spread --seed 0
score:
  agent: -7.5
