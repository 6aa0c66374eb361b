env: batched/simple_spread
env_kwargs: {}
settings:
  policy: EntityPolicy
  n_timesteps: 1280000
  n_envs: 256
  gradient_steps: 4
  learning_starts: 6400
  buffer_size: 40000
  learning_rate: lin_5e-3
  gamma: 0.85
  n_steps: 2
  tau: 0.1
  critic_loss: huber
  boltzmann_temperature:
    start: 0.15
    end: 0.02
  policy_groups: shared
  policy_kwargs:
    layer_norm: false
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
seed: 0
command: sb3-marl train --algo idqn --env batched/simple_spread --seed 0
score:
  agent: -9.14
