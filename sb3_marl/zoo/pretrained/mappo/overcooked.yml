env: jaxmarl/overcooked
env_kwargs:
  layout: cramped_room
settings:
  policy: MlpPolicy
  policy_groups: by_role
  policy_kwargs:
    agent_index: true
    layer_norm: true
  gamma: 0.99
  critic_scope: state
  n_envs: 128
  n_workers: 0
  n_steps: 64
  batch_size: 1024
  n_epochs: 2
  ent_coef:
    start: 0.01
    end: 0.0
  novelty_coef:
    start: 0.005
    end: 0.0
  learning_rate:
    start: 0.003
    end: 9.0e-05
  compile: false
  n_timesteps: 942208
seed: 0
command: python -m benchmarks.untuned --tasks overcooked-cramped-room --methods recommend
  --seeds 0
score:
  agent: 240.0
