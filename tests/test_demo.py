"""The demo, on fewer rows. `.ci/run` runs it whole, from a built wheel."""

import re

from dynajax.__main__ import main


def test_the_demo_prints_falling_gaps_and_converges(capsys):
    main(num_rows=100_000)
    output = capsys.readouterr().out

    rows = re.findall(r"^ +(\d+) +<?(\S+) +<?(\S+)$", output, re.MULTILINE)
    passes, dynasaga, saga = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert passes == list(range(7))
    assert dynasaga[0] == saga[0] > 0.1
    assert dynasaga[2] < saga[2] < saga[0]
    assert dynasaga[-1] < 1e-6
    assert output.count(": converged after") == 2
