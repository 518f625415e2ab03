"""What the experiments share: the search for a learning rate, verdicts, and drawing."""
