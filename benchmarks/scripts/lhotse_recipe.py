"""Lhotse's buckets and on-the-fly features, in a Hydra app."""

import time
from typing import Any

import hydra
import soundfile
import torch
from costs import NOISE, Model
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, OnTheFlyFeatures


def cut_of(number: int) -> Any:
    soundfile.write(f"{number}.flac", NOISE[: 16_000 + 2000 * number], 16_000)
    cut = Recording.from_file(f"{number}.flac").to_cut()
    cut.supervisions = [SupervisionSegment(str(number), cut.recording_id, 0, cut.duration, text="a")]
    return cut


@hydra.main(version_base="1.3")
def main(config: Any) -> None:
    def fetch(cuts: Any) -> Any:
        time.sleep(config.latency_ms / 1e3 * len(cuts))
        return cuts

    cuts = CutSet.from_cuts(map(cut_of, range(40))).repeat(2000)
    dataset = K2SpeechRecognitionDataset(cut_transforms=[fetch], input_strategy=OnTheFlyFeatures(Fbank()))
    sampler = DynamicBucketingSampler(cuts, max_duration=40, num_buckets=3, shuffle=True, buffer_size=200)
    loader = torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=config.train_ds.workers)
    model = Model(20)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in loader:
        model(batch["inputs"])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


main()
