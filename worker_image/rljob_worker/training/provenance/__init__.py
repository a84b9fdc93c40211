"""What a run is made from, so that no reuse of its output takes other models, data or code for the same."""
