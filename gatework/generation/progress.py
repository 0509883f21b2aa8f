"""What a long call says on stderr."""

from tqdm.auto import tqdm

_QUIET_SECONDS = 2


def bar(doing: str, total: int, unit: str) -> tqdm:
    looks = {"desc": doing, "unit": f" {unit}", "delay": _QUIET_SECONDS}
    return tqdm(total=total, leave=False, disable=total < 2, **looks)
