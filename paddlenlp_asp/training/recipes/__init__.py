"""Ways to train with a mask, one in each module. `config.RECIPES` lists them."""
