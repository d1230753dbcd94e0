"""The trio tasks of a running engine. Each owns some state and takes messages. Private: see `strata.open_engine`."""
