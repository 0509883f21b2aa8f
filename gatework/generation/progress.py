"""What a long call says on stderr."""

import threading

from tqdm.auto import tqdm

_QUIET_SECONDS = 2


def bar(doing: str, total: int, unit: str) -> tqdm:
    looks = {"desc": doing, "unit": f" {unit}", "delay": _QUIET_SECONDS}
    return tqdm(total=total, leave=False, disable=total < 2, **looks)


class _Compiling(threading.local):
    """Within it, a wait that began with a new program shows a line, which goes when it ends."""

    is_watched = False
    line: "_Line | None" = None

    def __enter__(self) -> None:
        self.is_watched = True

    def begin(self) -> None:
        if self.is_watched and self.line is None:
            self.line = _Line("Compiling for this model and these sizes. Later calls reuse it.")
            self.line.start()

    def __exit__(self, *_: object) -> None:
        line, self.line, self.is_watched = self.line, None, False
        if line is not None:
            line.ended.set()
            line.join()


class _Line(threading.Thread):
    def __init__(self, text: str) -> None:
        super().__init__(daemon=True)
        self.text, self.ended = text, threading.Event()

    def run(self) -> None:
        if not self.ended.wait(_QUIET_SECONDS):
            with tqdm(desc=self.text, bar_format="{desc}", leave=False):
                self.ended.wait()


compiling = _Compiling()
