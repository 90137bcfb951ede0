"""The store's sequence, by which events are ordered whatever the wall clock does."""

import math
import time

from sqlalchemy import Connection, bindparam, select

from tunefarm_tracker.store.schema import clock

_TICK_S = 1e-6
_LAST = select(clock.c.unix_s)
_ADVANCE = clock.update().where(clock.c.unix_s < bindparam("now")).values(unix_s=bindparam("now"))


def stamp(connection: Connection) -> float:
    """Returns a number above every earlier one, within a write.

    It is the Unix time, unless that has stepped back. So stamps compare with the times that older releases stored.
    """
    if connection.execute(_ADVANCE, {"now": (now := time.time())}).rowcount:
        return now
    if (last := connection.scalar(_LAST)) is None:
        connection.execute(clock.insert().values(unix_s=now))
        return now
    following = float(last + max(_TICK_S, math.ulp(last)))  # Centuries ahead, a tick would be rounded away.
    connection.execute(_ADVANCE, {"now": following})
    return following
