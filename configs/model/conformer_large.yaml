# A Conformer with CTC loss, the size of NeMo Conformer-CTC Large.
name: conformer_large
