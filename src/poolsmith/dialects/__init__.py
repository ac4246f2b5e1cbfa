"""Each framework's attributes, turned into the core description."""
