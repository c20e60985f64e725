"""Closes an rdma_cm channel while another thread asks it for an event. The argument is the daemon.

The daemon is stopped meanwhile, so that the close comes before the thread has begun to wait.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
import threading
import time
from pathlib import Path

GET_EVENT = 12
# Of /proc/PID/syscall: in no call, or in x86-64's or aarch64's futex for the interpreter's lock.
NOT_YET_ASKING = {"running", "-1", "202", "98"}

daemon = int(sys.argv[1])
channel = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
libc = ctypes.CDLL(None, use_errno=True)
event = ctypes.create_string_buffer(512)
command = struct.pack("IHHQ", GET_EVENT, 8, len(event), ctypes.addressof(event))
outcomes: list[tuple[int, int]] = []


def ask() -> None:
    outcomes.append((libc.write(channel, command, len(command)), ctypes.get_errno()))


signal.signal(signal.SIGUSR1, lambda *_: None)
os.kill(daemon, signal.SIGSTOP)
asker = threading.Thread(target=ask)
asker.start()
while Path(f"/proc/self/task/{asker.native_id}/syscall").read_text().split()[0] in NOT_YET_ASKING:
    time.sleep(0.001)
closer = threading.Thread(target=os.close, args=[channel])
closer.start()
while os.path.lexists(f"/proc/self/fd/{channel}"):
    time.sleep(0.001)
os.kill(daemon, signal.SIGCONT)
closer.join()
while not outcomes:
    libc.tgkill(os.getpid(), asker.native_id, signal.SIGUSR1)
    time.sleep(0.001)
assert outcomes == [(-1, errno.EINTR)], outcomes
