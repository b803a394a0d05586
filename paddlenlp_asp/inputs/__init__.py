"""Users' config files, corpora and labelled tables."""
