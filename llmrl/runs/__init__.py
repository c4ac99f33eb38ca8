"""What a run keeps on disk: its folder, logs, checkpoints and models."""
