"""What `tree_budget="auto"` decides: each step's program, and where its trees are cut."""
