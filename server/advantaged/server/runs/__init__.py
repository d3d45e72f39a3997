"""Figures about training, for the calls that name a run.

A worker notes what it answered in its `intake`. The process that has the HTTP port fetches those
notes (`reports`) into the replica's one `ledger`, and shows it as Prometheus `series`. So a
worker's death lowers no counter, and a name can be forgotten.
"""
