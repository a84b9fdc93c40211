"""`make bench`. Speed and memory are shown as ratios within one run, never asserted by tests."""
