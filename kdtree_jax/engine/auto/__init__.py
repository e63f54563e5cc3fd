"""What `tree_budget="auto"` decides: each round's budget, and where its trees are cut."""
