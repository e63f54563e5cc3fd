"""Tools: how they are declared to each family of models, and how its calls are written and read."""
