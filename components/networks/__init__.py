"""Networks. Each is a generator or, with `output="scalar"`, a discriminator on the same trunk."""
