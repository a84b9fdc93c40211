"""A role's model: where it comes from, its engine, and its export."""
