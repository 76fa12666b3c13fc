"""The rules of a Mesos master: frameworks, their offers, their tasks and the updates on those.

Frameworks and tasks are stored. Offers, filters and subscriptions end with a leader, as they do in Mesos.
"""
