"""Measure a Lhotse loader that computes its features on the fly.

python examples/lhotse_loader.py audio/ out/
"""

import sys
from pathlib import Path
from typing import Any

import torch
from lhotse import CutSet, Fbank, Recording
from lhotse.dataset import DynamicCutSampler, OnTheFlyFeatures
from torch.utils.data import DataLoader, Dataset

import audiobench


class Features(Dataset[dict[str, Any]]):
    def __init__(self) -> None:
        self.extract = OnTheFlyFeatures(Fbank())

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        return {"features": self.extract(cuts)[0], "cuts": list(cuts)}


def main(audio: str, folder: str) -> None:
    files = sorted(file for file in Path(audio).rglob("*") if file.suffix in (".wav", ".flac"))
    cuts = CutSet.from_cuts(Recording.from_file(file).to_cut() for file in files).resample(16_000).repeat()
    loader = DataLoader(Features(), sampler=DynamicCutSampler(cuts, max_cuts=8), batch_size=None, num_workers=1)
    model = torch.nn.GRU(80, 32, batch_first=True)

    result = audiobench.measure(
        loader,
        lambda batch: model(batch["features"])[0].square().mean().backward(),
        describe=lambda batch: ([cut.id for cut in batch["cuts"]], [cut.duration for cut in batch["cuts"]]),
        seconds=3,
    )
    result.save(folder)
    print(f"{result.summary.verdict}, with {result.summary.padding_share:.0%} padding")


if __name__ == "__main__":
    main(*sys.argv[1:])
