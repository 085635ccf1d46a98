"""Talks to itself in every usual way, then tries the test's server on the port given."""

import multiprocessing
import socket
import sys
from multiprocessing import shared_memory

for host in ("127.0.0.1", "localhost", socket.gethostname()):
    with socket.create_server(("", 0)) as server:
        socket.create_connection((host, server.getsockname()[1]), timeout=20).close()

forking = multiprocessing.get_context("fork")
with forking.Pool(2) as pool, forking.Manager() as manager:
    assert manager.list(pool.map(abs, [-1, -2]))[:] == [1, 2]
block = shared_memory.SharedMemory(create=True, size=16)
block.close()
block.unlink()

print("rendezvous works", flush=True)
socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=20).close()
