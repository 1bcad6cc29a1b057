"""Cepstral coefficients."""

from dataclasses import replace

import numpy as np
import scipy

from audiobench.errors import InputError
from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, Device
from audiobench.pipeline.stage import (
    Bands,
    Signal,
    Stage,
    Surroundings,
    Values,
)


class Dct(Stage):
    """The first terms of the orthonormal DCT-II across bins."""

    name = "dct"
    takes = ("log",)
    n_mfcc: Bands

    def gives(self, signal: Signal) -> Signal:
        if self.n_mfcc > signal.bins:
            raise InputError(f"pipeline.dct.n_mfcc cannot exceed the {signal.bins} bins that it is given.")
        return replace(signal, kind="frames", bins=self.n_mfcc)

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        return np.asarray(scipy.fft.dct(values, axis=0, norm="ortho")[: self.n_mfcc])

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        from torchaudio.functional import create_dct

        matrix = create_dct(self.n_mfcc, pipeline.before(self).bins, "ortho").T.to(device)
        return lambda batch: matrix @ batch.values

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        return signal.with_values(dali.fn.mfcc(signal.values, n_mfcc=self.n_mfcc, dct_type=2, normalize=True, axis=0))
