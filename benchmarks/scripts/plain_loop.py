"""A plain loop, whose workers come from a flag."""

import argparse

import torch
from costs import Clips, Model

parser = argparse.ArgumentParser()
parser.add_argument("work")
parser.add_argument("--clips", type=int, default=50_000)
parser.add_argument("--step-ms", type=float, default=20)
parser.add_argument("-j", "--jobs", type=int, default=0)
args = parser.parse_args()

model = Model(args.step_ms)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
loader = torch.utils.data.DataLoader(Clips(args.work, args.clips), batch_size=8, shuffle=True, num_workers=args.jobs)
for _ in range(10_000):
    for batch in loader:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
