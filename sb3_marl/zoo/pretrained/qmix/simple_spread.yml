env: batched/simple_spread
env_kwargs: {}
settings:
  policy: EntityPolicy
  n_timesteps: 1996800
  n_envs: 256
  gradient_steps: 4
  learning_starts: 6400
  buffer_size: 80000
  learning_rate: lin_3e-3
  gamma: 0.9
  tau: 0.05
  exploration_fraction: 0.1
  exploration_final_eps: 0.03
  policy_groups: shared
  critic_scope: state
  policy_kwargs:
    layer_norm: false
    mixer_width: 16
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
seed: 0
command: sb3-marl train --algo qmix --env batched/simple_spread --seed 0
score:
  agent: -8.46
