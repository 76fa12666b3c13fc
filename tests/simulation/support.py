from pathlib import Path

from orlop.model.spec import AppSpec
from orlop.simulation.faults import parse_fault
from orlop.simulation.fleets import Fleet
from orlop.simulation.scenario import Scenario, run
from orlop.simulation.world import new_node

GIB = 2**30
EXAMPLES = Path(__file__).parents[2] / "examples" / "simulation"


def fleet_of(count, cpu=4, zones=()):
    fleet = Fleet()
    fleet.add_alike(new_node("n", {"cpu": cpu}, {}), count, zones)
    return fleet


def simulate(fleet, *work, faults=(), strategy="spread", **options):
    """The work is services or arrivals."""
    specs = tuple(item for item in work if not isinstance(item, tuple))
    arrivals = [item for item in work if isinstance(item, tuple)]
    options |= {"app": AppSpec("app", specs) if specs else None, "arrivals": arrivals}
    targets = Scenario(fleet, **options).targets
    parsed = [parse_fault(text, targets) for text in faults]
    return run(Scenario(fleet, faults=parsed, **options), strategy).outcome
