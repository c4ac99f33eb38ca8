"""For tests of work that goes on in other threads."""

import threading
import time


def eventually(holds, seconds=60):
    for _ in range(seconds * 200):
        if holds():
            return True
        time.sleep(0.005)
    return False


def our_threads():
    """The one that samples ahead, and the episodes' workers. The event loop's lasts as long as the process."""
    return {thread for thread in threading.enumerate() if thread.name in ("llmrl-ahead", "llmrl-episode")}
