"""LMNGR_MODULES names a module that declines, which leaves a note that shows that it was loaded."""
import os

from ranks import run_teams


def check(team):
    assert "it was loaded" in team.info()["notes"], team.info()
    team.barrier()


assert os.environ["LMNGR_MODULES"]
run_teams(2, check)
