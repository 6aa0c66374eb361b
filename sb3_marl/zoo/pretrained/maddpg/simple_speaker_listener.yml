env: batched/simple_speaker_listener
env_kwargs:
  continuous_actions: true
settings:
  n_timesteps: 600000
  n_envs: 150
  gradient_steps: 1
  learning_starts: 3750
  buffer_size: 30000
  learning_rate: lin_1e-2
  policy_delay: 2
  gamma: 0.85
  n_steps: 4
  tau: 0.1
  action_noise:
    type: gaussian
    sigma: 0.2
  preactivation_penalty: 0.001
  policy_kwargs:
    activation_fn: SiLU
seed: 0
command: sb3-marl train --algo maddpg --env batched/simple_speaker_listener --seed
  0
score:
  speaker: -6.67
  listener: -6.67
