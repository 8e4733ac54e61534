"""A line for a real worker, which must be able to import it."""

import os

from benchmarks.race import Entry, Race, RacedLine, microseconds


class CrashingLine(RacedLine):
    name, device = "crashing", "cpu"

    def races(self, options):
        def sound():
            return Entry(lambda: None, {}, kernel=str(os.getpid()))

        yield Race("forward", "us", microseconds, {"auto": sound}, {"fa3": lambda: os._exit(1), "fa4": sound})
