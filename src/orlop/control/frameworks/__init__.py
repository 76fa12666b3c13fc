"""The rules of a Mesos master: frameworks, their offers, their tasks and the updates on those.

Frameworks and tasks are stored. Offers, filters and subscriptions are not: as in Mesos, they end with a leader.
"""
