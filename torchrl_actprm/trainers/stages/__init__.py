"""One short training loop for each kind of stage."""
