"""What the tests of every implementation share."""
