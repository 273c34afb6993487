"""What the checksums of swap files cost this process."""

import threading
import time
from typing import Any

from dsquant.deepspeed.nvme import swap_checksums


class ChecksumClock:
    """`waited` is what they delay the caller. `worked` is the processor time of all threads.

    With a core to spare the cost is the former, and without one the latter.
    """

    def __init__(self) -> None:
        self.waited, self._work = 0.0, list[float]()
        self._caller = threading.get_ident()
        hash_piece = swap_checksums._hash

        def timed_hash(data: Any) -> int:
            began = time.thread_time()
            digest = hash_piece(data)
            self._work.append(time.thread_time() - began)
            return digest

        swap_checksums._hash = timed_hash
        for name in ("__init__", "digests"):
            self._count_waiting(name)

    @property
    def worked(self) -> float:
        return sum(self._work)

    def _count_waiting(self, name: str) -> None:
        method = getattr(swap_checksums.Checksum, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            if threading.get_ident() == self._caller:
                self.waited += time.perf_counter() - began
            return result

        setattr(swap_checksums.Checksum, name, timed)
