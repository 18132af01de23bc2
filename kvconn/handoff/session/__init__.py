"""A decoder rank's sessions, one for each prefiller that it loads from.

protocol/loading.py decides what each load does next, and this package does it:

- dispatch.py runs on the model's thread. It starts every load, and finishes those that never wait.
- pool.py has the threads that all sessions share, and closes the sessions that are idle.
- turns.py is one session, which runs a load's turn on one of those threads.
- source.py is a session's open connections, through which the bytes are copied.
- jobs.py has a load's blocks, and works out which rows it reads next.
- following.py hears how far prefills have come, and wakes the loads that wait for them.

A job is one rank's load. Every job is reported exactly once, and only when nothing more will be
written for it.
"""

from kvconn.handoff.session.dispatch import Sessions
from kvconn.handoff.session.jobs import PeerJob
from kvconn.handoff.session.source import Source

__all__ = ["PeerJob", "Sessions", "Source"]
