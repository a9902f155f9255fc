"""xtrain's benchmarks: `python -m experiments.benchmarks NAME`; ../README.md lists them.

`__main__.py` is the command, `harness.py` times contestants against each other, `workloads.py` has
the models and the data, and `device.py` times single kernels. Every other module is one benchmark,
and provides:

    measure(args)           its results: a dict whose "rows" are the lines of the table
    COLUMNS                 the keys of a row that the table shows, each with its format

If it needs them, it also has:

    CASES                   the names that the command line can choose from, as `args.cases`
    ROUNDS                  how often each contestant is timed: the default of `args.rounds`
    add_arguments(parser)   its own options
"""
