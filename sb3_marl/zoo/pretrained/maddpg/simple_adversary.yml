env: batched/simple_adversary
env_kwargs:
  continuous_actions: true
settings:
  n_timesteps: 625000
  n_envs: 200
  gradient_steps: 1
  learning_starts: 5000
  buffer_size: 100000
  learning_rate: lin_6e-3
  policy_delay: 2
  gamma: 0.9
  tau: 0.15
  preactivation_penalty: 0.002
seed: 0
command: sb3-marl train --algo maddpg --env batched/simple_adversary --seed 0
score:
  adversary: -13.14
  agent: 5.32
