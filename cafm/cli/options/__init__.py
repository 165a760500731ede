"""Command-line options that several commands share. Like the commands, they import torch only on use."""
