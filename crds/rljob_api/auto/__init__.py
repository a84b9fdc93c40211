"""`allocation: auto`: what a step would take on some hardware, and the search for the quickest allocation that fits."""
