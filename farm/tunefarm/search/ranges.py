"""Chooses a range's next trials. Its bands of sizes take turns, and each learns from all the trials."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tunefarm.core.schedule import Config
from tunefarm.core.trial import Observation, relative_time
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.model.training_log import Scores
from tunefarm.search.prior import Prior
from tunefarm.search.proposing import Search

if TYPE_CHECKING:
    from tunefarm.model.shared import SharedModel


class RangeSearch:
    def __init__(
        self,
        space: RangeSpace,
        device: str,
        model: "SharedModel | None",
        band_hints: Sequence[Sequence[Config]],
        *,
        learns: bool,
    ) -> None:
        self._space, self._prior = space, Prior(space, device, model)
        self._searches = [
            Search(space.at(sizes), device, model, band_hints[band] if band_hints else (), learns=learns)
            for band, sizes in enumerate(space.middles)
        ]

    def propose(
        self, history: Sequence[Observation], pending: Sequence[Config], taken: Collection[str], count: int, seed: str
    ) -> list[tuple[Config, Scores]]:
        space, bands = self._space, len(self._searches)
        picks = [] if space.schedule(space.default()).digest in taken else [space.default()]
        turns = Counter((number - 1) % bands for number in range(len(taken) + len(picks), len(taken) + count))
        for band, wanted in turns.items():
            own = [Observation(one.config, relative_time(one, space.bands[band])) for one in history]
            known = [*pending, *picks], {*taken, *(space.schedule(one).digest for one in picks)}
            found = self._searches[band].propose(own, *known, wanted, f"{seed}/{band}", len(taken) // bands)
            picks += [config for config, _ in found]
        return [(config, self._prior.scores(config)) for config in picks]
