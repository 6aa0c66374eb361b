# The runs behind docs/results.md. Each has the tuned settings of its algorithm and env.
- algos: [maddpg, iddpg]
  envs: [batched/simple_speaker_listener]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

- algos: [maddpg]
  envs: &contests [batched/simple_adversary, batched/simple_tag]
  seeds: &three [0, 1, 2]

# An agent whose critic sees only itself is an IDDPG agent, so one run can hold both algorithms.
- name: IDDPG adversaries
  algos: [maddpg]
  envs: *contests
  seeds: *three
  settings: {critic_scope: {adversary_*: self}}

- name: IDDPG agents
  algos: [maddpg]
  envs: *contests
  seeds: *three
  settings: {critic_scope: {agent_*: self}}

- algos: [ddpg]
  envs: [Pendulum-v1, MountainCarContinuous-v0]
  seeds: *three

- algos: [mappo, idqn, qmix]
  envs: [batched/simple_spread]
  seeds: *three
