"""Hugging Face's Trainer, with its arguments from flags, or else from the code."""

import sys

from costs import Clips, Model
from transformers import HfArgumentParser, Trainer, TrainingArguments

work, step_ms, *flags = sys.argv[1:]
if flags:
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
else:
    arguments = TrainingArguments("checkpoints", use_cpu=True, gradient_accumulation_steps=2, save_strategy="no")
Trainer(Model(float(step_ms)), arguments, train_dataset=Clips(work)).train()
