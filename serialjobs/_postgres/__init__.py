"""The queues of several hosts, on PostgreSQL's advisory locks. Each module uses only those above it.

session    one connection, and keeping it from forked children
connect    from the URL to a session that is safe to lock on
pool       lending sessions, each to one borrower at a time
board      the locks and labels that other hosts see, and reading them back
line       one key's jobs in this process, and the first one's place at the server
sentry     the thread that wakes a waiting job when the server speaks
bulletin   showing other hosts what no lock tells: further waiters, and who waits for whom
survey     the server's queues and this process's lines as one: listings, obstacles, deadlocks
turns      a ticket's way: joining, waiting, holding and leaving
backend    the rest of the interface that serialjobs calls: deadlock notices, and steering jobs
"""
