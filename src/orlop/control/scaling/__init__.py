"""The planner's decisions as stored intents, and what follows from each.

autoscaler   when to decide, and what was decided last
survey       the state, as a picture for the planner
purchases    from a decision to buy until the node has joined, or is given up
releases     from a decision to release until the provider confirms it
errands      which calls to providers are due
healer       when a lost node is given up on
welcome      a new node first takes the work that it was bought for
settings     what operators ask of a pool's scaling
rebalance    `orlop rebalance`
explain      `orlop why` for pools and their nodes
"""
