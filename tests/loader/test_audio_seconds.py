from types import SimpleNamespace

import pytest
import torch

from audiobench.loader.audio_seconds import rate_of, read_audio_seconds

WAVES, FRAMES, TOKENS = torch.zeros(2, 32_000), torch.zeros(2, 80, 3000), torch.ones(2, 9, dtype=torch.long)


def mask(steps, *lengths):
    return (torch.arange(steps) < torch.tensor(lengths)[:, None]).long()


@pytest.mark.parametrize(
    ("batch", "seconds"),
    [
        ((WAVES, torch.tensor([32_000, 16_000]), TOKENS, torch.tensor([9, 4])), (3, 4)),
        ({"input_values": WAVES, "attention_mask": mask(32_000, 8000, 16_000), "labels": TOKENS}, (1.5, 4)),
        ({"input_features": FRAMES, "attention_mask": mask(3000, 100, 500)}, (6, 60)),
        ({"inputs": FRAMES.mT, "supervisions": {"num_frames": torch.tensor([3000, 1000])}}, (40, 60)),
        ({"audio": WAVES, "audio_lens": torch.tensor([8000, 8000]), "token_lens": torch.tensor([9, 4])}, (1, 4)),
        ({"input_features": FRAMES, "labels": TOKENS}, None),
        ({"input_features": FRAMES, "input_ids": TOKENS, "attention_mask": mask(9, 9, 4)}, None),  # the text's
        ((WAVES, torch.tensor([3, 7])), None),  # classes
        ((FRAMES, torch.tensor([80, 7])), None),  # and one that happens to equal the bins
        ([1, 2], None),
    ],
)
def test_lengths_are_read_only_where_they_are_surely_the_audios(batch, seconds):
    found = read_audio_seconds(batch, 16_000)
    assert (found and (found.audio, found.padded)) == (seconds and pytest.approx(seconds))


@pytest.mark.parametrize(
    ("rate", "seconds"),
    [
        ({"sample_rate": 32_000}, 2),
        ({"sr": torch.tensor([8000, 8000])}, 8),
        ({"sampling_rate": [8000, 16_000]}, None),
        ({"lr": 32_000}, None),
    ],
)
def test_the_rate_is_read_or_no_seconds_are_given(rate, seconds):
    found = read_audio_seconds({"audio": WAVES, "lengths": torch.tensor([32_000, 32_000])} | rate)
    assert (found.audio if found.knows_rate else None) == seconds


def test_a_dataset_may_give_the_rate():
    assert [rate_of(SimpleNamespace(**{name: 44_100})) for name in ("sample_rate", "SR", "segment")] == [
        44_100,
        44_100,
        None,
    ]
