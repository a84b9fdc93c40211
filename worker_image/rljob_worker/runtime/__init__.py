"""What any process of a worker needs: ranks, reporting, channels, the machine, users' code and downloads."""
