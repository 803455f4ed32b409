"""Audio files, log-mels, pitch tracks, post-processing and corpora. Importing the package imports nothing."""
