"""What `tune` checks and times, in a module for each list of the table.

A kernel has one list, but the time loop has one for each family of cells.

`PROBLEMS` lists the problems to time. Each has the keys that dispatch looks up in the table, with
`dtype` as a string. `SMOKE_TEST` is a problem that is small enough to interpret. A *case* is a
problem with any further options.

`checks(case)` lists the cases that must also pass before the entry for `case` enables the kernel:
the options and odd sizes that the entry applies to. A case with `"exact"` gets no tolerance.

`trial(case)` returns `(function, args)`. `function(implementation, *args)` runs the operation, and
takes its gradients too if the kernel computes them.

A module may also define `configs(problem)`, the values to try as a case's `"config"`;
`fingerprint(case)`, which names the case's cell, for the key that `PROBLEMS` leaves out;
`ACTIVATIONS` and `BUILDERS`, as in the kernel's `Rule`; and `HOST_CLOCK`, to be timed by the host.
"""

NAMES = ("lstm", "gru", "reduce", "batch_fc", "top_k", "sparse")
