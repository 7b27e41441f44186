"""Small inputs and checks that ship with the package."""
