env: jaxmarl/6h_vs_8z
env_kwargs: {}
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
  learning_rate:
    start: 0.003
    end: 9.0e-05
  compile: false
  n_timesteps: 831872
seed: 0
command: python -m benchmarks.untuned --tasks smax-6h-vs-8z --methods recommend --seeds
  0
score:
  ally: 2.0
