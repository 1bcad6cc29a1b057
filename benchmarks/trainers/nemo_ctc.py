"""A small Conformer from NeMo, on the 48 kHz MP3 files that train.json lists."""

import string

from lightning.pytorch import Trainer
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"
LABELS = [" ", *string.ascii_lowercase]
DATA = {"manifest_filepath": "train.json", "sample_rate": 16_000, "labels": LABELS, "shuffle": True}
CONFIG = {
    "sample_rate": 16_000,
    "labels": LABELS,
    "train_ds": DATA | {"batch_size": 8, "num_workers": 1},
    "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", "features": 80},
    "spec_augment": {"_target_": f"{MODULES}.SpectrogramAugmentation", "freq_masks": 2, "time_masks": 5},
    "encoder": {
        "_target_": f"{MODULES}.ConformerEncoder",
        "feat_in": 80,
        "n_layers": 1,
        "d_model": 32,
        "subsampling_conv_channels": 8,
    },
    "decoder": {
        "_target_": f"{MODULES}.ConvASRDecoder",
        "feat_in": 32,
        "num_classes": len(LABELS),
        "vocabulary": LABELS,
    },
    "optim": {"name": "adamw", "lr": 1e-4},
}

if __name__ == "__main__":
    trainer = Trainer(accelerator="cpu", max_epochs=100, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(EncDecCTCModel(OmegaConf.create(CONFIG), trainer))
