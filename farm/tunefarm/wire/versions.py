"""Whether a caller and a tracker can work together, and which to upgrade if not."""

from collections.abc import Mapping

from tunefarm.core.errors import TunefarmError

PROTOCOL = 1
"""The protocol rises with each release that adds to the .proto files something that must not be ignored."""
OLDEST_CALLER = 1
OLDEST_TRACKER = 1
_SPEAKS, _NEEDS = "tunefarm-protocol", "tunefarm-oldest-tracker"


def version_metadata() -> list[tuple[str, str]]:
    return [(_SPEAKS, str(PROTOCOL)), (_NEEDS, str(OLDEST_TRACKER))]


def check_caller(metadata: Mapping[str, object]) -> None:
    """A caller that says nothing, such as grpcurl, is taken to speak this protocol."""
    speaks, needs = (
        int(text) if (text := str(metadata.get(key, ""))).isdecimal() and len(text) < 9 else PROTOCOL
        for key in (_SPEAKS, _NEEDS)
    )
    if speaks < OLDEST_CALLER:
        raise TunefarmError(
            f"this host speaks protocol {speaks}, and the tracker needs {OLDEST_CALLER} or later; "
            "upgrade tunefarm on this host"
        )
    if needs > PROTOCOL:
        raise TunefarmError(
            f"this host needs protocol {needs} or later, and the tracker speaks {PROTOCOL}; upgrade the tracker"
        )
