"""The queues of several hosts, on PostgreSQL's advisory locks. Each module uses only those above it.

sessions   connecting, and reusing connections
board      what a session shows of itself to other hosts, and reading that back
line       one key's jobs in this process, and the thread that waits at the server for them
backend    the interface that the rest of serialjobs calls
"""
