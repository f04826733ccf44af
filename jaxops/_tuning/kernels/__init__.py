"""What `tune` times for each kernel but the LSTM's. Every module here has three names.

`PROBLEMS` lists the problems, each just as the operation puts it in its `Offer`, but with `dtype`
as a string. `REHEARSAL` is one that is small enough to interpret.

`trial(problem)` returns `(function, args)`. `function(implementation, *args)` calls the public
operation, and takes its gradients too if the kernel computes them.
"""
