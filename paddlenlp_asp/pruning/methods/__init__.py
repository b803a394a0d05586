"""Calibrated pruning methods, one in each module. `config.CALIBRATED_METHODS` lists them."""
