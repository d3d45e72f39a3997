"""Every rearrangement between the caller's arrays and a batch, each with its way back.

The way back is always two methods: one puts an answer in the form that came before, and `locate`
does the same for an error's index.

axes          The caller's axes, to rows or packed steps. It defines `Layout`, the way back.
tokens        Padded responses, to one step for each token, turn or row.
totals        A rollout, to one score for each trajectory.
trajectories  Responses, to a rollout.
pieces        One batch, to several.
joins         Several batches, to one.
"""
