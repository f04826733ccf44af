"""Finding races between the threads of an interpreted launch, which in fact move in step."""

import numpy as np

_NOBODY, _SEVERAL = -1, -2


class Accesses:
    """Who has loaded and stored each place in memory, among parties that nothing orders."""

    def __init__(self, parties: str) -> None:
        self._parties = parties
        self._regions: dict[str, np.ndarray] = {}

    def forget(self) -> None:
        """What has happened so far comes before all that follows."""
        self._regions.clear()

    def add(self, region: str, size: int, places: np.ndarray, who: np.ndarray, store: bool) -> None:
        """`who[n]` accesses `places[n]`, in a region that has `size` places."""
        if region not in self._regions:
            self._regions[region] = np.full((2, size), _NOBODY, np.int32)
        loaded, stored = self._regions[region]

        def by_another(record: np.ndarray) -> np.ndarray:
            return (record[places] != _NOBODY) & (record[places] != who)

        doing = f"race between {self._parties}: one {'stores' if store else 'loads'} {region}"
        if by_another(stored).any():
            raise RuntimeError(f"{doing} where another stored")
        if store and by_another(loaded).any():
            raise RuntimeError(f"{doing} where another loaded")
        record = stored if store else loaded
        record[places] = np.where(by_another(record), _SEVERAL, who)
        record[places[record[places] != who]] = _SEVERAL  # Those that came at once.
