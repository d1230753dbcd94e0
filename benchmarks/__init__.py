"""`strata bench`, and the generator of the test model. Private, apart from their command lines."""
