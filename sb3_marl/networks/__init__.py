"""The networks, which hold the weights of many agents in one tensor, so that one matmul serves them all.

**The batch is the last axis.** A layer computes ``W @ x``, and joining agents' features is a view and not a copy::

    [agents, features, batch]                 [agents * features, batch]

    agent 0 | feature 0   . . . . .           feature 0 of agent 0   . . . . .
            | feature 1   . . . . .    ->     feature 1 of agent 0   . . . . .
    agent 1 | feature 0   . . . . .           feature 0 of agent 1   . . . . .
            | feature 1   . . . . .           feature 1 of agent 1   . . . . .

**Stacks and slots.** A group is the agents that share a network, and they are its members. Groups whose networks have
equal shapes form a stack. Each weight of a stack has the group as its first axis, and one entry there is a slot::

    groups (a, b), (c, d) and (e)

    stack 0: weight[2, out, in]       stack 1: weight[1, out, in]
        slot 0: members a, b              slot 0: member e
        slot 1: members c, d

**Fold and unfold.** A slot runs once for all its members, whose batches ``fold`` lays side by side::

    [agents, features, batch]              [slots, features, members * batch]

    a | a0 a1 a2            fold ->
    b | b0 b1 b2                           slot 0 | a0 a1 a2 b0 b1 b2
    c | c0 c1 c2                           slot 1 | c0 c1 c2 d0 d1 d2
    d | d0 d1 d2          <- unfold
"""
