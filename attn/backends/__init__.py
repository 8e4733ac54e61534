"""One folder a backend. `base` says what each must offer."""
