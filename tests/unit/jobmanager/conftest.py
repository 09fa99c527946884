import pytest

from tests.unit.jobmanager.world import World


@pytest.fixture
def make_world(tmp_path):
    made = []

    def make(**nodes):
        made.append(World(tmp_path, **nodes))
        return made[-1]

    yield make
    for world in made:
        world.close()
