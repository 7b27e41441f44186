"""`fedduet keep`: tiny runs of two versions of the code, and the ledger that they justify."""
