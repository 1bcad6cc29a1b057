"""The places in a script's loop at which a batch arrives, meets the model, and has its backward pass.

A stack is told from these by its position in the code, so that steps need no hook on the model.
"""

import dis
import sys

from audiobench.script.account.looks import Place, Trail, trail_of

MOST_BACKWARDS = 8


class Landmarks:
    """What the first steps showed of the loop."""

    def __init__(self) -> None:
        self.pull: Trail = ()  # none if another thread takes the batches
        self.entries: list[Trail] = []  # at which a step first ran the model
        self.backwards: list[Trail] = []
        self.traced_lines: set[tuple[str, int]] = set()  # that made a call, on a traced step's way to the model

    def on_backward(self) -> None:
        """Note the caller's place, in the first steps."""
        if len(self.backwards) < MOST_BACKWARDS:
            self.backwards.append(trail_of(sys._getframe()))

    def aligned(self, trail: Trail) -> Trail:
        """Give a stack as if its loop had been called from where it was in the first steps."""
        known = [landmark for landmark in (self.pull, *self.entries, *self.backwards) if landmark]
        depth = min((parting(known[0], landmark) for landmark in known), default=0)
        if len(known) < 2 or depth >= len(known[0]):
            return trail
        loop = known[0][depth].code
        found = next((at for at, place in enumerate(trail) if place.code is loop), None)
        is_unique = all(place.code is not loop for place in known[0][:depth])
        return known[0][:depth] + trail[found:] if found is not None and is_unique else trail

    def own_part(self, trail: Trail) -> Trail:
        """Leave out the frames that only lead to the loop, and through it to a landmark."""
        return trail[max(parting(trail, landmark) for landmark in (self.pull, *self.entries, *self.backwards)) :]

    def wraps_the_loader(self, trail: Trail) -> bool:
        """Tell whether it lies in a generator or a function through which the loop gets its batches."""
        return bool(self.entries and self.pull) and parting(trail, self.pull) > parting(self.entries[0], self.pull)

    def gives_a_value(self, trail: Trail) -> bool:
        """Tell whether the loop keeps the result of what it has called."""
        place = self._statement(trail)
        later = (found.opname for found in dis.get_instructions(place.code) if found.offset > place.offset)
        return next(later, "") != "POP_TOP"

    def was_traced(self, trail: Trail) -> bool:
        """Tell whether a step was seen to pass here first. Another branch may hold a model of its own."""
        place = self._statement(trail)
        makes_no_call = place is trail[-1] and not dis.opname[place.code.co_code[place.offset]].startswith("CALL")
        return makes_no_call or (place.frame.file, place.frame.line) in self.traced_lines

    def _statement(self, trail: Trail) -> Place:
        return trail[parting(trail, self.entries[0])]

    def is_before_the_model(self, trail: Trail) -> bool:
        """Tell whether a step comes here before it first runs the model."""
        return bool(self.entries) and all(_precedes(trail, entry) for entry in self.entries)

    def is_before_a_backward(self, trail: Trail) -> bool:
        """Tell whether a backward pass is still to come in its step. With none in the script, one always is."""
        return not self.backwards or any(_precedes(trail, backward) for backward in self.backwards)


def parting(trail: Trail, landmark: Trail) -> int:
    """Find the depth of the last function that two stacks have in common."""
    depth = 0
    for own, other, own_callee, other_callee in zip(trail, landmark, trail[1:], landmark[1:], strict=False):
        if own.code is not other.code or own.offset != other.offset or own_callee.code is not other_callee.code:
            break
        depth += 1
    return depth


def _precedes(trail: Trail, landmark: Trail) -> bool:
    depth = parting(trail, landmark)
    return trail[depth].code is landmark[depth].code and trail[depth].offset < landmark[depth].offset
