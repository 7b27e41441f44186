"""One module per dataset, each with a `SOURCE` and a `read` function."""
