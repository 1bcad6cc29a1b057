import pytest
import torch
from torch.utils.data import DataLoader

from audiobench.script.sources import Sources


def sources_after(events, wanted=None):
    """A letter is a batch of that loader, under no_grad if it is a capital; a dot is a backward pass."""
    sources, loaders, found = Sources(wanted), {name: DataLoader([1]) for name in "abc"}, {}
    for event in events:
        if event == ".":
            sources.on_step(is_backward=True)
            continue
        with torch.set_grad_enabled(event.islower()):
            found[event] = source = sources.find(loaders[event.lower()])
        source.batches += 1
        sources.on_batch(source)
    return sources, {source: name for name, source in found.items()}


def played(events, wanted=None):
    sources, names = sources_after(events, wanted)
    return names.get(sources.picked), "".join(name for source, name in names.items() if sources.is_trained_on(source))


@pytest.mark.parametrize(
    ("events", "picked", "beside"),
    [
        ("BBa.a.", "a", ""),  # a sanity check
        ("bbbba.a.", "a", ""),  # a pass for statistics
        ("b.a.a.", "a", ""),  # a dry run
        ("aa..aa..", "a", ""),  # accumulation, whose batches come together
        ("a.BBa.BBa.", "a", "B"),  # validation after every step is part of it
        ("a.a.b.a.", "a", "b"),  # two loaders in turn
        ("a.a.AAAa.", "a", ""),  # evaluation on the training set
        ("aaaa", None, ""),
        ("aaaa....", None, ""),  # it is loaded once, into a list
    ],
)
def test_the_training_loader_is_picked(events, picked, beside):
    assert played(events) == (picked, beside)


def test_a_key_picks_another():
    assert played("ab.ab.", wanted=2) == ("b", "a")
    assert played("aaaa", wanted=1) == (None, "")  # a pass for statistics, even of the loader that is asked for


def test_a_loader_that_a_model_reads_is_an_input_and_not_the_training_loader():
    sources, clips, noises = Sources(None), DataLoader([1]), DataLoader([2])

    def take(loader, wait_s):
        source = sources.find(loader)
        source.batches += 1
        source.wait_s += wait_s
        sources.on_batch(source)

    class AddNoise(torch.nn.Module):
        def forward(self):
            take(noises, 1.0)

    for _ in range(2):
        take(clips, 0.0)
        AddNoise()()
        sources.on_step(is_backward=True)
    assert (sources.picked.number, [other.number for other in sources.other_inputs()]) == (1, [2])


def test_a_loader_that_is_built_for_each_epoch_is_one_and_two_in_one_loop_are_two():
    sources, kept = Sources(None), [DataLoader([1]), DataLoader([2])]
    assert {sources.find(DataLoader([epoch])).number for epoch in range(3)} == {1}
    assert [sources.find(loader).number for loader in kept * 2] == [2, 3, 2, 3]


def test_the_training_loader_is_built_anew_while_the_last_one_lives():
    sources, loaders = Sources(None), [DataLoader([epoch]) for epoch in range(2)]
    for loader in loaders:
        source = sources.picked = sources.find(loader)
        source.is_new_epoch = False
    assert len(sources.all) == 1
