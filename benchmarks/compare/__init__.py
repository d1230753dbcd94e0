"""`python -m strata.benchmarks.compare`, which measures installed versions of Strata against each other, in turns."""
