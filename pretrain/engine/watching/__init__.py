"""Where a run's numbers go: its logs, TensorBoard and the profiler. None of them can end a run."""
