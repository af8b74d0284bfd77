"""A file for each kind of layer. Importing one declares its spellings."""
