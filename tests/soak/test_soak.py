import re
import subprocess
import sys

import numpy as np
import pytest

from tests.soak.model import ABSENT, GONE, Held, Model
from tests.soak.tally import LOST, WRONG, Tally
from tests.soak.wire import Answer
from tests.support import ROOT

OLD, NEW = np.zeros(2), np.ones(2)
ACKNOWLEDGED, REFUSED, UNANSWERED = Answer(200), Answer(507), Answer(None, may_have_acted=True)


def test_a_short_soak():
    command = [sys.executable, "-m", "tests.soak", "--seed", "1", "--seconds", "6"]
    command += ["--loads", "kept-tensors"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    faults = ("server killed", "worker killed", "disk full", "in the upload", "in the reply")
    for counted in (*faults, "call", "batch", "job", "program", "resident tensor"):
        assert re.search(rf"{counted}: [1-9]", done.stdout), done.stdout
    assert re.search(r"kept-tensors +longest wait +\d+ ms", done.stdout), done.stdout


@pytest.mark.parametrize(
    ("new", "answer", "seen", "verdict"),
    [
        (Held(NEW), ACKNOWLEDGED, [OLD], WRONG),
        (Held(NEW), ACKNOWLEDGED, [ABSENT.code], LOST),
        (Held(NEW), ACKNOWLEDGED, [GONE.code], LOST),
        (Held(NEW), REFUSED, [NEW], WRONG),
        (Held(NEW), UNANSWERED, [OLD], None),
        (Held(NEW), UNANSWERED, [NEW], None),
        (Held(NEW), UNANSWERED, [NEW, OLD], WRONG),
        (Held(NEW, kept_at=0), ACKNOWLEDGED, [NEW, GONE.code], None),
        (Held(NEW, kept_at=0), ACKNOWLEDGED, [GONE.code, NEW], WRONG),
        (Held(NEW, kept_at=1), ACKNOWLEDGED, [GONE.code], LOST),
        (ABSENT, ACKNOWLEDGED, [OLD], WRONG),
    ],
)
def test_the_model_judges_what_is_seen_after_a_change(new, answer, seen, verdict):
    model = Model(tally := Tally(), "user")
    model.change("w", [Held(OLD)], ACKNOWLEDGED)
    model.change("w", [new], answer)
    for each in seen:
        model.saw_none("w", each, kills=1) if isinstance(each, str) else model.saw_value("w", each)
    assert [kind for kind, found in tally.failures.items() if found] == [verdict] * bool(verdict)
