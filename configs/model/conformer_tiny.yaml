# A Conformer with CTC loss, small enough to train on one core.
name: conformer_tiny
