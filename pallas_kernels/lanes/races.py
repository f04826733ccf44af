"""Detecting data races in an interpreted launch, whose threads really run in lockstep."""

import numpy as np

_NOBODY, _SEVERAL = -1, -2


class AccessLog:
    """Which actor (a thread or a block) loaded and stored each address since the last barrier."""

    def __init__(self, actors: str) -> None:
        self._actors = actors
        self._regions: dict[str, np.ndarray] = {}

    def forget(self) -> None:
        """Record a barrier: no earlier access can race with a later one."""
        self._regions.clear()

    def add(
        self, region: str, size: int, offsets: np.ndarray, who: np.ndarray, store: bool
    ) -> None:
        """Record that actor `who[n]` accesses `offsets[n]`, in a region of `size` elements."""
        if region not in self._regions:
            self._regions[region] = np.full((2, size), _NOBODY, np.int32)
        loaded, stored = self._regions[region]

        def by_another(owners: np.ndarray) -> np.ndarray:
            return (owners[offsets] != _NOBODY) & (owners[offsets] != who)

        doing = f"race between {self._actors}: one {'stores' if store else 'loads'} {region}"
        if by_another(stored).any():
            raise RuntimeError(f"{doing} where another stored")
        if store and by_another(loaded).any():
            raise RuntimeError(f"{doing} where another loaded")
        owners = stored if store else loaded
        owners[offsets] = np.where(by_another(owners), _SEVERAL, who)
        owners[offsets[owners[offsets] != who]] = _SEVERAL  # Several actors in this one call.
