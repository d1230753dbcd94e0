"""`strata bench`, which measures a running server through HTTP."""
