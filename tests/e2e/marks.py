import pytest

# The first test also builds the images.
QUICK = [pytest.mark.e2e, pytest.mark.timeout(3600)]
SLOW = [*QUICK, pytest.mark.slow]
