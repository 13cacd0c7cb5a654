"""ALBERT, a pretrained model that applies one layer 12 times, with early exit on SST-2."""
