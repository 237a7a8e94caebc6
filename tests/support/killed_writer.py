"""Usage: killed_writer.py DB ROUNDS. Prints, for each round, the writes that were acknowledged before a kill -9.

Each round's writer is forked, since starting Python a hundred times would take a minute.
"""

import itertools
import json
import os
import random
import signal
import sys
import time

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem

TRIALS_PER_WRITE = 3
_DEVICE = Device(amd_target("gfx942"), 304, "Test card", 2**36, 2**22, "", "")


def write_for_ever(path, first, acknowledgements):
    store = Store(Database(path))
    for number in itertools.count(first):
        facts = {"solver": "any", "solver_version": 1, "source_hash": "", "outcome": Outcome.OK, "time_us": number}
        trials = [Trial(config={"variant": variant}, **facts) for variant in range(TRIALS_PER_WRITE)]
        store.add_trials(parse_problem(f"reduce -D 4,{number} -R 1 -O 0"), _DEVICE, trials)
        os.write(acknowledgements, b"%d\n" % number)


def one_round(path, first, delay_s):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            write_for_ever(path, first, writing)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading) as lines:
        acknowledged = [lines.readline()]
        time.sleep(delay_s)
        os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        return list(map(int, [*acknowledged, *lines]))


if __name__ == "__main__":
    path, rounds, chance = sys.argv[1], int(sys.argv[2]), random.Random(0)
    Database(path).close()
    parse_problem("reduce -D 4,2 -R 1 -O 0")  # its imports
    print(json.dumps([one_round(path, 10**6 * (index + 1), chance.uniform(0, 0.02)) for index in range(rounds)]))
