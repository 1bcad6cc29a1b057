from dataclasses import replace

import pytest

from audiobench.timing.course import Seen, due_look, next_move

START = Seen(
    spent_share=0.05,
    warm_share=0.0,
    looks=0,
    blocks=4,
    second_epoch_blocks=None,
    epoch_end_share=None,
    wants_step_alone=False,
)


@pytest.mark.parametrize(
    ("last", "changes", "move"),
    [
        ("block", {}, "block"),
        ("block", {"wants_step_alone": True}, "step alone"),
        ("block", {"spent_share": 0.2, "wants_step_alone": True}, "look"),
        ("look", {"spent_share": 0.2}, "settle"),
        ("look", {"spent_share": 0.2, "wants_step_alone": True}, "step alone"),
        ("look", {"spent_share": 0.2, "is_clear": True}, "stop"),
        ("look", {"spent_share": 0.7}, "stop"),
        ("step alone", {"wants_step_alone": True}, "settle"),
        ("settle", {"spent_share": 0.7, "wants_step_alone": True}, "block"),
    ],
)
def test_the_next_move(last, changes, move):
    assert next_move(last, replace(START, **changes)) == move


@pytest.mark.parametrize(
    ("changes", "look"),
    [
        ({"spent_share": 0.13}, 0),
        ({"spent_share": 0.13, "warm_share": 0.05}, None),
        ({"spent_share": 0.13, "looks": 1}, None),
        ({"spent_share": 0.64, "warm_share": 0.6}, 2),
        ({"spent_share": 3.0, "blocks": 3}, None),
        ({"spent_share": 0.7, "epoch_end_share": 0.9}, None),
        ({"spent_share": 0.7, "epoch_end_share": 2.0}, 2),
        ({"spent_share": 1.0, "second_epoch_blocks": 3}, None),
        ({"spent_share": 1.0, "second_epoch_blocks": 4}, 2),
        ({"spent_share": 1.3, "second_epoch_blocks": 0}, 2),
    ],
)
def test_a_look_waits_for_its_time_for_blocks_and_for_an_epochs_end(changes, look):
    assert due_look(replace(START, **changes)) == look
