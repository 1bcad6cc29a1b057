"""Loops with nothing to mend, whose models are real and run on the CPU. The argument names one."""

import copy
import itertools
import logging
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

KIND = sys.argv[1]


class Frames(Dataset):
    def __init__(self):
        self.frames = torch.randn(400, 80)

    def __len__(self):
        return 10**5

    def __getitem__(self, number):
        return self.frames[: 200 + number * 37 % 200 if KIND == "varying" else 300]


def padded(clips):
    return nn.utils.rnn.pad_sequence(clips, batch_first=True)


def encoder(width, layers):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.Sequential(nn.Linear(80, width), nn.TransformerEncoder(layer, layers), nn.Linear(width, 80))


def functional(frames, weights):
    for weight in weights:
        frames = torch.tanh(frames @ weight)
    return frames


torch.set_num_threads(1)
loader = DataLoader(Frames(), 2 if KIND == "large" else 4, shuffle=True, num_workers=1, collate_fn=padded)
model = encoder(512, 6) if KIND == "large" else encoder(96, 2)
teacher = copy.deepcopy(model).requires_grad_(False)
critic = encoder(64, 1)
weights = [torch.randn(shape, requires_grad=True) for shape in [(80, 512), *[(512, 512)] * 4, (512, 80)]]
optimizer = torch.optim.AdamW([*model.parameters(), *critic.parameters(), *weights], 1e-4)

for step, frames in zip(itertools.count(), loader):
    optimizer.zero_grad()
    target = teacher(frames) if KIND == "teacher" else frames
    output = functional(frames, weights) if KIND == "functional" else model(frames)
    if KIND == "adversarial":
        (critic(output.detach()).mean() - critic(frames).mean()).backward()
        output = critic(output)
    loss = (output - target).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if KIND == "teacher":
        for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.01)
    if step % 10 == 0:
        logging.getLogger(__name__).warning("loss %.3f", loss.item())
