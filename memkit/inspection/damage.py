"""Asks the backends what running out of memory has destroyed."""

from memkit.plugins import Damage, FindsDamage
from memkit.plugins._registry import active, expect, guarded


def find_damage(error: BaseException | None) -> Damage | None:
    for backend, finder in active(FindsDamage):
        with guarded(backend.name, "look for damage"):
            if damage := expect(finder.find_damage(error), Damage | None):
                return damage
    return None
