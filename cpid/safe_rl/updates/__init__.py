"""On-policy update rules, each with its settings. They import torch lazily, because plots read the registry."""
