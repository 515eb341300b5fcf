"""The queues of one machine. Each module uses only those above it.

posix, windows   all that differs between operating systems; `system` picks one
directory        where the files are
roster           the layout of the table of live jobs, in a file that every process maps
table            opening, locking, growing and mending that file
presence         how this process shows that it is alive, and how it is woken
markers          a second guard on running jobs, which survives the loss of the files
door             keeps tasks in order while the table lock is busy
member           this process's share of all these, and clearing away the dead
queues           the protocol: join, look, sleep, leave, wake
backend          listing, cancelling, reporting, and the edges for deadlock detection
"""
