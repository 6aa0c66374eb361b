env: batched/simple_spread
env_kwargs:
  continuous_actions: true
settings:
  n_timesteps: 600000
  n_envs: 192
  gradient_steps: 4
  learning_starts: 4800
  buffer_size: 80000
  learning_rate: lin_3e-3
  policy_delay: 3
  gamma: 0.87
  tau: 0.03
  policy_groups: shared
  critic_groups: independent
  policy_kwargs:
    net_arch:
      pi:
      - 96
      - 64
      qf:
      - 128
      - 64
    n_critics: 1
seed: 0
command: sb3-marl train --algo masac --env batched/simple_spread --seed 0
score:
  agent: -8.05
