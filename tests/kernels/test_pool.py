"""The CPU pool's threads end when it is closed, whatever each of them has seen of the last task."""

import subprocess
import sys

CLOSING_AT_ONCE = """
import time
from strata.kernels.devices.pool import Calls, Pool

nothing = Calls("portable", [], {}.get, by_ticket=False)
for _ in range(50):
    pool = Pool("portable", [0] * 8, pinned=False)
    time.sleep(0.01)  # The threads fall asleep, and then wake in any order.
    pool.start(nothing, mailbox=0)
    pool.close()
"""


def test_a_pool_closes_right_after_a_task_was_started():
    """It runs in a process of its own, since a thread that does not end would spin for the rest of the tests."""
    subprocess.run([sys.executable, "-c", CLOSING_AT_ONCE], check=True, timeout=120)
